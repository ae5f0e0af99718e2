#include "formats/group_targets.h"

#include "base/text.h"

namespace unquant {

GroupTargets::GroupTargets(const Description& about, bool (*counts)(const Json& group)) {
  std::vector<PatternIndex::Pattern> patterns;
  for (const auto& [key, group] : about.setting("config_groups").members()) {
    const Json& weights = group["weights"];
    if (!weights.is_object() || (counts && !counts(group))) continue;
    const u64 width = stated_count(weights["num_bits"], "num_bits").value_or(8);
    all_.insert(width);
    for (const Json& entry : group["targets"].items()) {
      const std::string_view target = entry.string();
      if (!target.starts_with("re:")) {
        by_name_[target].insert(width);
        continue;
      }
      // A regex that does not parse here may well match in Python, so it is tried on every name.
      const Regex& regex = expressions_.emplace_back(target.substr(3), width).first;
      patterns.push_back(
          {regex.matches_start("") ? target.substr(3) : "", PatternIndex::Syntax::regex});
    }
  }
  index_ = PatternIndex(patterns);
}

std::set<u64> GroupTargets::widths_of(std::string_view module) const {
  if (const auto named = by_name_.find(module); named != by_name_.end()) return named->second;
  std::set<u64> widths;
  for (const size_t i : index_.candidates(module)) {
    const auto& [regex, width] = expressions_[i];
    if (!widths.contains(width) && regex.matches_start(module).value_or(true)) widths.insert(width);
  }
  if (!widths.empty()) return widths;
  const auto of_class =
      by_name_.find(contains(last_component(module), "embed") ? "Embedding" : "Linear");
  return of_class == by_name_.end() ? widths : of_class->second;
}

}  // namespace unquant
