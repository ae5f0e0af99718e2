// MXFP4: E2M1 nibbles, low first, with an E8M0 byte b for each 32 along a row.
//
//   P.weight or P.weight_packed            U8 or I8 [N, K/2]
//   P.weight_scale, _scale_inv or P.scale  U8 or E8M0 [N, K/32]
//
//   W = q * 2^(b - 127)
//
// Some files store the scales as floats, and one producer's bytes are E5M3.
//
// gpt-oss has X.blocks, U8 [E, R, K/32, 16], and X.scales. Under the names X_blocks and X_scales
// the dense X is the transpose, [E, K, R].
//
// Defined by openai/gpt-oss, gpt_oss/torch/weights.py, and transformers, integrations/mxfp4.py.
#include "formats/schemes.h"
#include "formats/weight.h"

namespace unquant::mxfp4 {
namespace {

constexpr u64 group = 32;

void describe(Description& about, Findings& /*findings*/) {
  about.says_mxfp4 |= about.method == "mxfp4" || about.word("store_dtype") == "mxfp4" ||
                      about.word("routed_experts_quant_method") == "mxfp4" ||
                      lowercase(about.config.model_setting("expert_dtype")
                                    .otherwise(about.setting("expert_dtype"))
                                    .string()) == "fp4";
}

Parameter& set_recipe(Weight& weight, Shape shape, const StoredTensor& scales,
                      bool (*scale_type)(DType) = is_exponent, u64 size = group) {
  weight.expect(scales, scale_type, block_grid(shape, {1, size}));
  weight.set_rows({Element::e2m1, Packing::stream, 4}, std::move(shape));
  weight.recipe.format = "mxfp4";
  return weight.set_scales(scales, {1, size});
}

void recognize_blocks(Weight& weight) {
  const StoredTensor& blocks = weight.codes();
  const auto stem = weight.module("blocks");
  if (blocks.dtype != DType::U8 || !stem || !ends_with_any(*stem, {".", "_"})) return;
  const bool fits = blocks.rank() >= 3 && blocks.shape.back() == group / 2;
  if (!fits && !weight.peek(*stem, "scales")) return;

  weight.begin(stem->substr(0, stem->size() - 1));
  const StoredTensor& scales = weight.require(*stem, "scales");
  const auto columns = fits ? checked_product(std::span(blocks.shape).last(2), 2) : std::nullopt;
  if (!columns)
    weight.refuse(Code::bad_layout, "MXFP4 blocks must be U8 [..., rows, groups, 16], not {}",
                  blocks.type_text());
  set_recipe(weight, with_last_axes(blocks.shape, 2, {*columns}), scales);

  // transformers keeps its dense experts [E, in, out]; the original code does not.
  if (stem->ends_with('_')) {
    weight.transpose();
    weight.recipe.format += ", transposed";
  }
}

/// Integer formats have these types and shapes too, so only the config can say that this is MXFP4.
bool may_have_float_scales(const Weight& weight, const StoredTensor& scales) {
  const Description& about = weight.about();
  const StoredTensor& codes = weight.codes();
  return about.says_mxfp4 && !(about.has_integer_weights && codes.dtype == DType::I8) &&
         is_dense_float(scales.dtype) && scales.shape == block_grid(codes.shape, {1, group / 2});
}

const StoredTensor* find_scales(const Weight& weight, const PartNames& names) {
  const StoredTensor* last = names.module ? weight.peek(*names.module, ".scale")
                                          : weight.peek(names.stem, "_weight_scale");
  for (const StoredTensor* scales :
       {weight.peek(names.stem, "_scale"), weight.peek(names.stem, "_scale_inv"), last}) {
    if (scales && (is_exponent(scales->dtype) || may_have_float_scales(weight, *scales)))
      return scales;
  }
  return nullptr;
}

void recognize_rows(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  const PartNames names = part_names(codes);
  const StoredTensor* scales = find_scales(weight, names);
  if (!scales) return;
  const LayerSpec spec = weight.spec(names.module.value_or(names.stem));
  if (spec.labelled) return;

  begin_named(weight, names);
  weight.take(scales->name);
  Shape shape = weight.unpacked_shape(2);
  if (spec.e5m3_group) {
    Parameter& grid =
        set_recipe(weight, std::move(shape), *scales, is_dtype<DType::U8>, *spec.e5m3_group);
    grid.dtype = DType::U8;
    grid.transform = Transform::unsigned_e5m3;
    weight.recipe.format = fmt::format("fp4, e5m3 scales, group {}", *spec.e5m3_group);
  } else if (is_dense_float(scales->dtype)) {
    set_recipe(weight, std::move(shape), *scales, is_dense_float);
    weight.recipe.scale_rule = ScaleRule::power_of_two;
    weight.recipe.format += ", float scales";
  } else if (scales->rank() == codes.rank() && codes.bytes > 0 &&
             scales->shape.back() * 24 == codes.shape.back()) {
    weight.refuse(Code::unsupported, "MXFP6 is not supported");
  } else {
    set_recipe(weight, std::move(shape), *scales);
  }
  if (names.module) weight.amend(*names.module);
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U8 && codes.dtype != DType::I8) return;
  recognize_blocks(weight);
  if (!weight.begun() && codes.rank() >= 2) recognize_rows(weight);
}

/// Real parameters are called `scale` and `scales` too, so the type must be that of an exponent.
std::optional<std::string> owner_of(const Scope& /*scope*/, const StoredTensor& tensor) {
  const std::string& name = tensor.name;
  if (!is_exponent(tensor.dtype)) return std::nullopt;
  if (ends_with_any(name, {".scales", "_scales"})) return name.substr(0, name.size() - 7);
  if (last_component(name) == "scale" && tensor.dtype == DType::F8_E8M0) return weight_beside(name);
  return std::nullopt;
}

}  // namespace

Family family() {
  return {
      .name = "MXFP4",
      .summary = "gpt-oss, DeepSeek-V4 and others",
      .methods = {"mxfp4"},
      .keys = {.read = {"expert_dtype", "store_dtype", "routed_experts_quant_method"}},
      .model_keys = {"expert_dtype"},
      .code_suffixes = {"_blocks", ".blocks"},
      .describe = describe,
      .recognize = recognize,
      .owner_of = owner_of,
      .alphabet = float_codes,
  };
}

}  // namespace unquant::mxfp4
