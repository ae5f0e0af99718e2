// This file lists what `quantize` may write, so it refuses a new format until that is added here.
#include "formats/schemes.h"

namespace unquant {
namespace {

constexpr std::string_view compressed_tensors = "compressed-tensors";

bool has_known_codes(const Recipe& recipe) {
  const Coding& coding = recipe.coding;
  switch (coding.element) {
    case Element::e4m3:
    case Element::e5m2:
    case Element::e4m3fnuz:
    case Element::e5m2fnuz:
    case Element::signed_byte: return coding.packing == Packing::stream;
    case Element::e2m1:
      return coding.packing == Packing::stream || coding.packing == Packing::high_first;
    case Element::integer:
      return (coding.packing == Packing::stream || coding.packing == Packing::whole_words) &&
             coding.offset == 1 << (coding.bits - 1);
    default: return false;
  }
}

bool is_global_scale(const Parameter& parameter) {
  return parameter.role == Role::scale_multiplier || parameter.role == Role::scale_divisor;
}

bool is_known_parameter(const Parameter& parameter, bool two_levels) {
  const DType dtype = parameter.dtype;
  const bool is_float = dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16;
  if (parameter.transform != Transform::none) return false;
  if (is_global_scale(parameter)) return two_levels && is_float;
  return parameter.role == Role::scale &&
         (parameter.layout == Layout::rows || parameter.layout == Layout::swizzled) &&
         (two_levels ? dtype == DType::F8_E4M3 : is_float || dtype == DType::F8_E8M0);
}

bool has_two_levels(const Recipe& recipe) {
  return recipe.coding.element == Element::e2m1 &&
         std::ranges::count_if(recipe.parameters, is_global_scale) == 1;
}

/// The first stored tensor that is neither codes, a scale that can be written, nor a stored shape.
const StoredTensor* find_unknown_part(const Recipe& recipe) {
  for (const Parameter& parameter : recipe.parameters) {
    if (!is_known_parameter(parameter, has_two_levels(recipe))) return parameter.tensor;
  }
  for (const StoredTensor* part : std::span(recipe.parts).subspan(1)) {
    if (std::ranges::count(recipe.parameters, part, &Parameter::tensor) == 0 &&
        !part->name.ends_with("_shape"))
      return part;
  }
  return nullptr;
}

void choose_fit(const Recipe& recipe, const Description& about, Scheme& scheme) {
  const Parameter* scales = recipe.find(Role::scale);
  if (!scales) return;
  const Element element = recipe.coding.element;
  const bool powers =
      scales->dtype == DType::F8_E8M0 || recipe.scale_rule == ScaleRule::power_of_two;
  const bool mx = powers && recipe.block_rows == 1 && recipe.block_columns == 32 &&
                  (element == Element::e2m1 || element == Element::e4m3);
  const bool by_compressed_tensors = (about.family && about.family->name == compressed_tensors) ||
                                     recipe.codes().name.ends_with("_packed");
  if (has_two_levels(recipe)) {
    scheme.fit = Fit::two_level;
  } else if (mx && by_compressed_tensors) {
    // compressed-tensors rounds the maximum up only from 1.75 times the power of two below it.
    scheme.fit = Fit::power_above;
    scheme.bound = element == Element::e2m1 ? 7 : 448;
  } else {
    scheme.fit = powers || about.word("scale_fmt") == "ue8m0" ? Fit::power_covering : Fit::ratio;
  }
}

}  // namespace

void refuse_if_altered(const std::string& name, const Recipe& recipe) {
  const StoredTensor& stored = recipe.codes();
  const u64 width = dtype_width(stored.dtype);
  const bool in_order =
      recipe.pitch == recipe.columns * width && recipe.units() * width == stored.bytes;
  if (in_order && recipe.parameters.empty() && recipe.factor == 1) return;
  fail(Code::unsupported, {stored.file->path(), name},
       "converting the reference repairs {}, which quantize cannot undo", quote(name));
}

Scheme scheme_of(const std::string& name, const Recipe& recipe, const Description& about) {
  const Family& family = families()[recipe.family];
  const bool known =
      family.alphabet && has_known_codes(recipe) && recipe.factor == 1 && recipe.row_phase == 0;
  const StoredTensor* part = find_unknown_part(recipe);
  if (!known || part) {
    fail(
        Code::unsupported, {recipe.codes().file->path(), name},
        "{} is stored as {}{}, which quantize cannot write; it writes FP8, MXFP8, MXFP4, NVFP4 and "
        "symmetric compressed-tensors integers, so use the quantizer of {}",
        quote(name), recipe.format, known ? fmt::format(", with {}", quote(part->name)) : "",
        family.alphabet || family.name.empty() ? "that format" : family.name);
  }
  Scheme scheme{family.alphabet(about, recipe)};
  choose_fit(recipe, about, scheme);
  return scheme;
}

}  // namespace unquant
