// Inkling's stacked experts: NVFP4 codes and block scales, low nibble first, under names of their
// own.
//
//   X                           U8 [E, N, K/2]
//   X.scale                     E4M3 [E, N, K/16]
//   X.scale2                    F32 [E]              W = q * (scale * scale2)
//
// and in its second release:
//
//   X_scale                     E4M3 [E, N, K/16]
//   X_amax                      F32 [E]
//   X_outer_scale_denominator   F32 [1]              W = (q * scale) * (amax / denominator)
//
// Defined by sgl-project/sglang, models/inkling.py, and transformers, core_model_loading.py.
#include "formats/schemes.h"
#include "formats/weight.h"

namespace unquant::inkling {
namespace {

constexpr u64 group = 16;

void begin(Weight& weight, std::string_view scale_ending, std::string_view format) {
  const StoredTensor& codes = weight.codes();
  weight.begin(codes.name);
  const StoredTensor& scales = weight.require(codes.name, scale_ending);
  const Shape shape = weight.unpacked_shape(2);
  weight.expect(scales, is_dtype<DType::F8_E4M3>, block_grid(shape, {1, group}));
  weight.set_rows({Element::e2m1, Packing::stream, 4}, shape);
  weight.set_scales(scales, {1, group});
  weight.recipe.format = format;
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U8) return;
  const auto has = [&](std::string_view ending) {
    return weight.peek(codes.name, ending) != nullptr;
  };
  // Under the usual names, a scale of this type is another producer's.
  const auto has_block_scales = [&](std::string_view ending) {
    const StoredTensor* scales = codes.rank() == 3 ? weight.peek(codes.name, ending) : nullptr;
    return scales && scales->dtype == DType::F8_E4M3 && !codes.name.ends_with(".weight");
  };
  if (has(".scale2") || has_block_scales(".scale")) {
    begin(weight, ".scale", "nvfp4, Inkling");
    weight.add_matrix_values(Role::scale_multiplier, weight.require(codes.name, ".scale2"));
    weight.drop(weight.peek(codes.name, ".original_shape"));
  } else if (has("_outer_scale_denominator") || has_block_scales("_scale")) {
    begin(weight, "_scale", "nvfp4, Inkling 2");
    weight.add_matrix_values(Role::matrix_factor, weight.require(codes.name, "_amax"));
    weight.add_matrix_values(Role::matrix_factor_divisor,
                             weight.require(codes.name, "_outer_scale_denominator"));
  }
}

}  // namespace

Family family() {
  return {
      .name = "Inkling",
      .summary = "its two forms of NVFP4",
      .part_suffixes = {"_weight.scale2", "_outer_scale_denominator"},
      .run_time_extras = {"input_amax"},
      .recognize = recognize,
      .alphabet = float_codes,
  };
}

}  // namespace unquant::inkling
