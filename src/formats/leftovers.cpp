#include "formats/leftovers.h"

#include <algorithm>

namespace unquant {

std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  const std::string_view name = tensor.name;
  if (vocabulary().parts.contains(last_component(name)))
    return std::string(module_of(name)) + "weight";
  for (const std::string_view suffix : vocabulary().part_suffixes) {
    if (name.ends_with(suffix)) return strip_suffix(name, suffix);
  }
  for (const Family& family : families()) {
    if (auto owner = family.owner_of ? family.owner_of(scope, tensor) : std::nullopt) return owner;
  }
  return std::nullopt;
}

bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor) {
  return vocabulary().run_time_extras.contains(last_component(tensor.name)) ||
         std::ranges::any_of(families(), [&](const Family& family) {
           return family.is_run_time_extra && family.is_run_time_extra(scope, tensor);
         });
}

bool is_idle_part(const Scope& scope, const StoredTensor& part, const std::string& owner) {
  if (std::ranges::any_of(vocabulary().input_scalings,
                          [&](auto ending) { return part.name.ends_with(ending); }))
    return false;
  if (scope.about.stored_dense) return true;
  const StoredTensor* weight = scope.weights.find(owner);
  if (!weight || !is_dense_float(weight->dtype)) return false;
  return scope.about.partly_dense || std::ranges::any_of(families(), [&](const Family& family) {
           return family.is_placeholder && family.is_placeholder(scope, part);
         });
}

bool is_in_lost_shard(const Scope& scope, const std::string& weight) {
  const auto& lost = scope.weights.unavailable;
  const auto has_any = [&](std::string_view stem, const Names& endings) {
    return std::ranges::any_of(
        endings, [&](auto ending) { return lost.contains(std::string(stem).append(ending)); });
  };
  return lost.contains(weight) || has_any(weight, vocabulary().code_suffixes) ||
         has_any(module_of(weight), vocabulary().codes);
}

}  // namespace unquant
