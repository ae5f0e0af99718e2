// Packed codes that no family has claimed. Copied through, they would pass for weights.
//
// Masks, ids and routing tables are integer matrices too. So a tensor counts as codes only if a
// scale lies beside it, or if the set is quantized and the tensor is named like a weight.
#include <algorithm>
#include <unordered_map>

#include "formats/recognize.h"

namespace unquant::unknown_packing {
namespace {

void refuse_named_codes(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  const std::string_view module = module_of(codes.name);
  if (module.empty() || !is_among(last_component(codes.name), vocabulary().codes)) return;
  weight.begin(module, "weight");
  if (codes.name.ends_with("_packed")) weight.require(module, "weight_scale");
  weight.refuse(Code::unsupported, "no known format packs a weight as {} {}", quote(codes.name),
                codes.type_text());
}

/// The names that contain "scale", sorted.
struct ScaleNames {
  std::vector<std::string_view> sorted;
  std::unordered_map<std::string_view, const StoredTensor*> by_module;  ///< Each module's first.

  explicit ScaleNames(const Description& about) {
    for (const StoredTensor* tensor : about.weights.tensors) {
      if (!contains(tensor->name, "scale")) continue;
      sorted.push_back(tensor->name);
      if (contains(last_component(tensor->name), "scale"))
        by_module.try_emplace(module_of(tensor->name), tensor);
    }
    std::ranges::sort(sorted);
  }
};

/// A tensor whose name goes on from the codes' with a word like "scale", or is its module's scale.
const StoredTensor* find_scale(const Weight& weight) {
  if (const auto module = weight.module(".weight")) {
    for (const char* sibling :
         {".weight_scale", ".weight_scale_inv", ".scale_weight", ".scales", ".scale"}) {
      if (const StoredTensor* scale = weight.peek(*module, sibling)) return scale;
    }
  }
  const auto& names = weight.about().derived<ScaleNames>().sorted;
  for (const char separator : {'.', '_'}) {
    const std::string start =
        std::string(weight.module("_packed").value_or(weight.codes().name)) + separator;
    for (auto name = std::ranges::lower_bound(names, start);
         name != names.end() && name->starts_with(start); ++name) {
      if (contains(name->substr(start.size()), "scale")) return weight.scope().weights.find(*name);
    }
  }

  const std::string_view name = weight.codes().name;
  const auto& siblings = weight.about().derived<ScaleNames>().by_module;
  const auto sibling = siblings.find(module_of(name));
  const bool found = sibling != siblings.end() && sibling->second != &weight.codes();
  return found && contains(last_component(name), "weight") ? sibling->second : nullptr;
}

void recognize(Weight& weight) {
  refuse_named_codes(weight);
  const StoredTensor& codes = weight.codes();
  const Scope& scope = weight.scope();
  if (codes.rank() < 2 || !(is_integer(codes.dtype) || dtype_bits(codes.dtype) < 8)) return;
  const auto module = weight.module(".weight");
  const bool narrow = dtype_bits(codes.dtype) <= 32;
  if ((!narrow && !module) || owner_of(scope, codes) || is_run_time_extra(scope, codes)) return;

  if (const StoredTensor* scale = find_scale(weight)) {
    weight.begin(codes.name);
    weight.take(scale->name);
    weight.refuse(Code::unsupported, "no known format has codes of {} with {} {}{}",
                  codes.type_text(), quote(scale->name), scale->type_text(),
                  scope.about.declared ? "" : "; is its config missing?");
  }
  const bool quantized = scope.about.declared || scope.has_quantized_weights() ||
                         (module && weight.spec(*module).labelled);
  if (narrow && quantized &&
      contains_any(last_component(codes.name), {"weight", "proj", "packed"})) {
    weight.begin(codes.name);
    const DType type = codes.dtype;
    const bool known = type == DType::U8 || type == DType::I8 || (type == DType::U32 && module);
    if (!known)
      weight.refuse(Code::unsupported, "no known format has codes of {} under this name",
                    codes.type_text());
    weight.refuse(Code::missing_part, "it is packed as {}, but has no scale; is a shard missing?",
                  codes.type_text());
  }
}

/// Under --no-detect, pairing some weights with --scale must not let other packed codes through.
void recognize_undetected(Weight& weight) {
  if (!weight.options().detect && weight.scope().found_quantized) recognize(weight);
}

}  // namespace

Family family() { return {.recognize = recognize, .recognize_last = recognize_undetected}; }

}  // namespace unquant::unknown_packing
