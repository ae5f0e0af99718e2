// Which of a config's `config_groups` a module belongs to.
#pragma once

#include <set>
#include <unordered_map>

#include "base/patterns.h"
#include "formats/description.h"

namespace unquant {

class GroupTargets {
 public:
  /// Takes the groups that quantize weights and that `counts` accepts.
  explicit GroupTargets(const Description& about, bool (*counts)(const Json& group) = nullptr);

  /// The `num_bits` of the groups that name `module`; else of those that match it; else of those
  /// that take its class.
  std::set<u64> widths_of(std::string_view module) const;
  const std::set<u64>& all_widths() const { return all_; }

 private:
  std::unordered_map<std::string_view, std::set<u64>> by_name_;
  std::vector<std::pair<Regex, u64>> expressions_;
  PatternIndex index_;
  std::set<u64> all_;
};

}  // namespace unquant
