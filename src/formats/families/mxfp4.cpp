// MXFP4: E2M1 nibbles, low first, with an E8M0 byte b for each 32 along a row.
//
//   P.weight or P.weight_packed            U8 or I8 [N, K/2]
//   P.weight_scale, _scale_inv or P.scale  U8 or E8M0 [N, K/32]
//
//   W = q * 2^(b - 127)
//
// gpt-oss has X.blocks, U8 [E, R, K/32, 16], and X.scales. Under the names X_blocks and X_scales
// the dense X is the transpose, [E, K, R].
//
// Defined by openai/gpt-oss, gpt_oss/torch/weights.py, and transformers, integrations/mxfp4.py.
#include "formats/weight.h"

namespace unquant::mxfp4 {
namespace {

constexpr u64 group = 32;

void set_recipe(Weight& weight, Shape shape, const StoredTensor& scales) {
  weight.expect(scales, is_exponent, with_last_axes(shape, 1, {ceil_div(shape.back(), group)}));
  weight.set_rows({Element::e2m1, Packing::stream, 4}, std::move(shape));
  weight.set_scales(scales, {1, group});
  weight.recipe.format = "mxfp4";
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

void recognize_rows(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  const auto module = weight.module(codes.name.ends_with("_packed") ? ".weight_packed" : ".weight");
  if (module && weight.spec(*module).labelled) return;

  const std::string name = module ? std::string(*module) + ".weight" : codes.name;
  for (const std::string& scale_name :
       {name + "_scale", name + "_scale_inv",
        module ? std::string(*module) + ".scale" : name + "_weight_scale"}) {
    const StoredTensor* scales = weight.peek(scale_name);
    if (!scales || !is_exponent(scales->dtype)) continue;
    weight.begin(name);
    weight.take(scale_name);
    const u64 bytes = codes.shape.back();
    if (scales->rank() == codes.rank() && scales->shape.back() * 24 == bytes && bytes > 0)
      weight.refuse(Code::unsupported, "MXFP6 is not supported");
    if (bytes > UINT64_MAX / 2) weight.refuse(Code::bad_layout, "its shape is absurd");
    set_recipe(weight, with_last_axes(codes.shape, 1, {2 * bytes}), *scales);
    if (module) weight.amend(*module);
    return;
  }
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U8 && codes.dtype != DType::I8) return;
  recognize_blocks(weight);
  if (!weight.begun() && codes.rank() >= 2) recognize_rows(weight);
}

/// Real parameters have these names too, so the type must agree.
std::optional<std::string> owner_of(const Scope& /*scope*/, const StoredTensor& tensor) {
  const std::string& name = tensor.name;
  if (!is_exponent(tensor.dtype)) return std::nullopt;
  if (ends_with_any(name, {".scales", "_scales"})) return name.substr(0, name.size() - 7);
  if (last_component(name) == "scale" && tensor.dtype == DType::F8_E8M0)
    return std::string(module_of(name)) + "weight";
  return std::nullopt;
}

}  // namespace

Family family() {
  return {
      .name = "MXFP4",
      .summary = "gpt-oss, DeepSeek-V4 and others",
      .methods = {"mxfp4"},
      .model_keys = {"expert_dtype"},
      .code_suffixes = {"_blocks", ".blocks"},
      .recognize = recognize,
      .owner_of = owner_of,
  };
}

}  // namespace unquant::mxfp4
