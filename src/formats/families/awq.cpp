// AWQ's GEMM layout: 4-bit codes in groups of inputs, stored transposed.
//
//   P.qweight   I32 [K, N/8]   a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
//   P.qzeros    I32 [G, N/8]   likewise
//   P.scales    float [G, N]
//
//   W[n,k] = (q[k,n] - z[g,n]) * scales[g,n],  where g = k / group_size
//
// Defined by casper-hansen/AutoAWQ, awq/modules/linear/gemm.py.
#include "formats/weight.h"

namespace unquant::awq {
namespace {

constexpr Coding nibbles{Element::integer, Packing::interleaved, 4};
constexpr std::array<std::string_view, 2> activation_scales{"act.scales", "gelu_impl.scales"};

std::string refusal(const Description& about) {
  const bool other_width =
      about.method == "awq" && stated_count(about.setting("bits"), "bits").value_or(4) != 4;
  return other_width ? "AWQ at other than 4 bits" : "";
}

/// Folds the scales that some architectures divide the MLP's activation by into its output weight.
void fold_activation_scales(Weight& weight, std::string_view module) {
  if (!is_one_of(last_component(module), {"dense_4h_to_h", "fc_out", "down_proj", "c_proj", "fc2"}))
    return;
  for (const std::string_view name : activation_scales) {
    const StoredTensor* divisors = weight.take(module_of(module), name);
    if (!divisors) continue;
    weight.expect(*divisors, is_dense_float, {weight.recipe.rows});
    weight.recipe.format += ", activation scales folded in";
    weight.recipe.add_vector(Role::row_divisor, *divisors);
    return;
  }
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::I32 || codes.rank() != 2) return;
  const auto module = weight.module(".qweight");
  if (!module) return;
  const StoredTensor* seen = weight.peek(*module, ".scales");
  const bool shaped = seen && seen->rank() == 2 && seen->shape[1] == 8 * codes.shape[1];
  if (!shaped && weight.about().method != "awq") return;

  weight.begin(*module, ".weight");
  const StoredTensor& scales = weight.require(*module, ".scales");
  const StoredTensor& zeros = weight.require(*module, ".qzeros");
  if (codes.bytes == 0 || scales.bytes == 0 || scales.rank() != 2) {
    weight.refuse(Code::bad_layout, "qweight {} and scales {} are no AWQ matrices",
                  codes.type_text(), scales.type_text());
  }
  const u64 inputs = codes.shape[0];
  const u64 outputs = 8 * codes.shape[1];
  const u64 groups = scales.shape[0];
  weight.expect(scales, is_dense_float, {groups, outputs});
  weight.expect(zeros, is_dtype<DType::I32>, {groups, codes.shape[1]});

  weight.set_rows(nibbles, {inputs, outputs});
  if (!weight.about().is_conv1d(*module)) weight.transpose();
  const u64 group_size = find_group_size(weight, inputs, groups);
  weight.set_scales(scales, {group_size, 1});
  Parameter& zero_points = weight.recipe.add_grid(Role::zero_point, zeros);
  zero_points.layout = Layout::packed_rows;
  zero_points.coding = nibbles;
  weight.recipe.format = fmt::format("awq gemm, 4-bit, {}", group_text(group_size, inputs));
  weight.prefers_f16 = scales.dtype == DType::F16;
  fold_activation_scales(weight, *module);
}

std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  const std::string_view name = tensor.name;
  if (last_component(name) != "scales") return std::nullopt;
  if (tensor.rank() == 2 && scope.about.method == "awq") return weight_beside(name);
  // Activation scales that no weight has taken corrupt the model, whether dropped or copied.
  if (ends_with_any(name, {".act.scales", ".gelu_impl.scales"})) return tensor.name;
  return std::nullopt;
}

}  // namespace

Family family() {
  return {
      .name = "AWQ",
      .summary = "4 bits, the gemm layout",
      .methods = {"awq"},
      .keys = {.harmless = {"do_fuse", "fuse_max_seq_len", "modules_to_fuse"},
               .values = {{{"format", "checkpoint_format"}, {"gemm"}}}},
      .input_scalings = {".scales"},
      .refusal = refusal,
      .recognize = recognize,
      .owner_of = owner_of,
  };
}

}  // namespace unquant::awq
