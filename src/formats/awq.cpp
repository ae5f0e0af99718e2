// AWQ's GEMM layout: GPTQ's names, but nibbles run along each row, in an interleaved order.
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

constexpr Coding interleaved_nibbles{Element::integer, Packing::interleaved, 4};

bool is_i32(DType dtype) { return dtype == DType::I32; }

/// Some architectures divide the activation by these before the MLP's output projection.
void fold_activation_scales(Module& module, std::string_view prefix) {
  const std::string_view projection = last_component(prefix);
  if (!is_one_of(projection, {"dense_4h_to_h", "fc_out", "down_proj", "c_proj", "fc2"})) return;
  const std::string_view parent = prefix.substr(0, prefix.size() - projection.size());
  for (const char* name : {"act.scales", "gelu_impl.scales"}) {
    const StoredTensor* divisors = module.take(fmt::format("{}{}", parent, name));
    if (!divisors) continue;
    Recipe& recipe = module.dense.recipe;
    module.expect(*divisors, is_dense_float, {recipe.rows});
    recipe.format += ", activation scales folded in";
    recipe.load_row_divisors = [divisors](u64 first, std::span<float> out) {
      read_floats(*divisors, first, out);
    };
    return;
  }
}

}  // namespace

void recognize_awq(Module& module) {
  const StoredTensor& codes = module.codes;
  if (codes.dtype != DType::I32 || codes.rank() != 2) return;
  const auto prefix = module.prefix(".qweight");
  if (!prefix) return;
  const StoredTensor* seen = module.peek(*prefix, ".scales");
  const bool shaped = seen && seen->rank() == 2 && seen->shape[1] == 8 * codes.shape[1];
  if (!shaped && module.description().method != "awq") return;

  module.begin(*prefix + ".weight");
  const StoredTensor& scales = module.require(*prefix, ".scales");
  const StoredTensor& zeros = module.require(*prefix, ".qzeros");
  if (codes.bytes == 0 || scales.bytes == 0 || scales.rank() != 2) {
    module.refuse(Code::bad_layout, "qweight {} and scales {} are no AWQ matrices",
                  codes.type_text(), scales.type_text());
  }
  const u64 inputs = codes.shape[0];
  const u64 outputs = 8 * codes.shape[1];
  const u64 groups = scales.shape[0];
  module.expect(scales, is_dense_float, {groups, outputs});
  module.expect(zeros, is_i32, {groups, codes.shape[1]});

  module.set_rows(interleaved_nibbles, {inputs, outputs});
  if (!module.description().is_conv1d(*prefix)) module.transpose();
  Recipe& recipe = module.dense.recipe;
  recipe.block_rows = infer_group_size(module, inputs, groups);
  recipe.block_columns = 1;
  recipe.format = fmt::format("awq gemm, 4-bit, group {}", group_text(recipe.block_rows, inputs));
  recipe.has_zeros = true;
  recipe.prefers_f16 = scales.dtype == DType::F16;
  recipe.load_grids = [grid = GridTensor{&scales, groups, outputs}, &zeros](const Grids& grids) {
    grid.read_scales(grids);
    read_packed_rows(zeros, interleaved_nibbles, grids.cells, grids.zeros);
  };
  fold_activation_scales(module, *prefix);
}

}  // namespace unquant
