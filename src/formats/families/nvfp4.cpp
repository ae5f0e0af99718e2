// NVFP4: E2M1 nibbles, an E4M3 scale s for each 16 along a row, and one F32 scale g over those.
//
//   P.weight         U8 [N, K/2]      or P.weight_packed
//   P.weight_scale   E4M3 [N, K/16]
//   P.weight_scale_2 F32 []           W = q * (s * g); or P.weight_global_scale: W = q * (s / g)
//
// Under the first names, producers differ in the order of the nibbles and of the scales, and the
// shapes seldom show which. So a producer's family, or the user, must say.
//
// Defined by NVIDIA/Model-Optimizer, modelopt/torch/quantization/qtensor/nvfp4_tensor.py.
#include "formats/weight.h"

namespace unquant::nvfp4 {
namespace {

constexpr u64 group = 16;
constexpr Nvfp4Layout packed_layout{.producer = "compressed-tensors", .global_scale_divides = true};

Nvfp4Layout choose_layout(const Weight& weight, std::string_view module) {
  const LayerSpec spec = weight.spec(module);
  if (!spec.nvfp4_refusal.empty()) weight.refuse(Code::unsupported, "{}", spec.nvfp4_refusal);
  if (spec.nvfp4) return *spec.nvfp4;
  weight.refuse(Code::ambiguous_layout,
                "NVFP4 has several layouts with these names and shapes, and nothing says which "
                "this is; pass {}",
                assumption_flags("nvfp4"));
}

void check_parts(const Weight& weight, const StoredTensor& scales, const StoredTensor& global,
                 const Nvfp4Layout& layout) {
  const Shape& packed = weight.codes().shape;
  const size_t rank = packed.size();
  if (rank < 2 || packed.back() > UINT64_MAX / 2)
    weight.refuse(Code::bad_layout, "NVFP4 codes cannot have the shape {}", shape_text(packed));
  if (rank == 3 && scales.shape == Shape{packed[0], packed[1] / 8, packed[2]})
    weight.refuse(Code::unsupported, "NVFP4 packed along the middle axis is not supported");
  Shape grid{packed[rank - 2], ceil_div(2 * packed.back(), group)};
  if (layout.swizzled_scales) grid = swizzled_shape(grid[0], grid[1]);
  weight.expect(
      scales, [](DType t) { return t == DType::F8_E4M3 || t == DType::U8; },
      with_last_axes(packed, 2, {grid[0], grid[1]}));

  if (rank == 3 && global.shape == Shape{packed[0], 2})
    weight.refuse(Code::unsupported, "NVFP4 with two global scales an expert is not supported");
  const bool per_expert = rank == 3 && global.shape == Shape{packed[0]};
  if (!is_dense_float(global.dtype) || (global.elements() != 1 && !per_expert))
    weight.refuse(Code::scale_shape, "its global scale {} is {}, not one value", quote(global.name),
                  global.type_text());
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U8) return;
  const auto packed_module = weight.module(".weight_packed");
  const auto module = packed_module ? packed_module : weight.module(".weight");
  const std::string stem = module ? std::string(*module) + ".weight" : codes.name + "_weight";
  const std::string_view global_suffix = packed_module ? "_global_scale" : "_scale_2";
  const StoredTensor* seen = weight.peek(stem, "_scale");
  if (!weight.peek(stem, global_suffix) && !(seen && seen->dtype == DType::F8_E4M3)) return;

  weight.begin(module ? stem : codes.name);
  const StoredTensor* global = weight.take(stem, global_suffix);
  const StoredTensor& scales = weight.require(stem, "_scale");
  if (!global) global = &weight.require(stem, global_suffix);
  const Nvfp4Layout layout =
      packed_module ? packed_layout : choose_layout(weight, module.value_or(codes.name));
  check_parts(weight, scales, *global, layout);

  weight.set_rows(
      {Element::e2m1, layout.high_nibble_first ? Packing::high_first : Packing::stream, 4},
      with_last_axes(codes.shape, 1, {2 * codes.shape.back()}));
  Parameter& grid = weight.set_scales(scales, {1, group});
  grid.dtype = DType::F8_E4M3;
  if (layout.swizzled_scales) grid.layout = Layout::swizzled;
  Parameter& factor = weight.recipe.add_vector(
      layout.global_scale_divides ? Role::scale_divisor : Role::scale_multiplier, *global);
  factor.matrices = std::exchange(factor.columns, 1);
  weight.recipe.format = fmt::format("nvfp4, {}", layout.producer);
  if (module) weight.amend(*module);
}

}  // namespace

Family family() {
  return {
      .name = "NVFP4",
      .summary = "in each producer's order of nibbles and scales",
      .parts = {"weight_scale_2", "weight_global_scale"},
      .part_suffixes = {"_weight_scale_2"},
      .recognize = recognize,
  };
}

}  // namespace unquant::nvfp4
