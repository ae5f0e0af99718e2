// MXFP4: E2M1 nibbles, low first, with one power-of-two scale for each 32 along a row.
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

constexpr u64 group = 32;

bool is_byte(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }
bool is_exponent(DType dtype) { return dtype == DType::U8 || dtype == DType::F8_E8M0; }

void set_mxfp4(Module& module, Shape shape, const StoredTensor& scales) {
  module.expect(scales, is_exponent, with_last_axes(shape, 1, {ceil_div(shape.back(), group)}));
  module.set_rows({Element::e2m1, Packing::stream, 4}, std::move(shape));
  Recipe& recipe = module.dense.recipe;
  recipe.format = "mxfp4";
  recipe.block_rows = 1;
  recipe.block_columns = group;
  recipe.load_grids = [grid = scale_grid(scales, recipe.rows, scales.shape.back())](
                          const Grids& grids) { grid.read_scales(grids); };
}

}  // namespace

void recognize_gpt_oss(Module& module) {
  const StoredTensor& blocks = module.codes;
  const auto stem = module.prefix("blocks");
  if (blocks.dtype != DType::U8 || !stem || !ends_with_any(*stem, {".", "_"})) return;
  const bool fits = blocks.rank() >= 3 && blocks.shape.back() == group / 2;
  if (!fits && !module.peek(*stem, "scales")) return;

  module.begin(stem->substr(0, stem->size() - 1));
  const StoredTensor& scales = module.require(*stem, "scales");
  const auto columns = fits ? checked_product(std::span(blocks.shape).last(2), 2) : std::nullopt;
  if (!columns) {
    module.refuse(Code::bad_layout, "MXFP4 blocks must be U8 [..., rows, groups, 16], not {}",
                  blocks.type_text());
  }
  set_mxfp4(module, with_last_axes(blocks.shape, 2, {*columns}), scales);

  // transformers keeps its dense experts [E, in, out]; the original code does not.
  if (stem->ends_with('_')) {
    module.transpose();
    module.dense.recipe.format += ", transposed";
  }
}

void recognize_mxfp4(Module& module) {
  const StoredTensor& codes = module.codes;
  if (!is_byte(codes.dtype) || codes.rank() < 2) return;
  const auto prefix = module.prefix(codes.name.ends_with("_packed") ? ".weight_packed" : ".weight");
  if (prefix && !is_one_of(module.comfy_format(*prefix), {"", "mxfp4"})) return;

  const std::string name = prefix ? *prefix + ".weight" : codes.name;
  for (const std::string& scale_name : {name + "_scale", name + "_scale_inv",
                                        prefix ? *prefix + ".scale" : name + "_weight_scale"}) {
    const StoredTensor* scales = module.peek(scale_name);
    if (!scales || !is_exponent(scales->dtype)) continue;
    module.begin(name);
    module.take(scale_name);
    const u64 bytes = codes.shape.back();
    if (scales->rank() == codes.rank() && scales->shape.back() * 24 == bytes && bytes > 0) {
      module.refuse(Code::unsupported, "MXFP6 is not supported");
    }
    if (bytes > UINT64_MAX / 2) module.refuse(Code::bad_layout, "its shape is absurd");
    set_mxfp4(module, with_last_axes(codes.shape, 1, {2 * bytes}), *scales);
    if (prefix) module.fold_input_scale(*prefix);
    return;
  }
}

}  // namespace unquant
