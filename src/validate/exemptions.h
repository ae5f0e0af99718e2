#pragma once

#include <optional>

#include "core/pattern_index.h"
#include "core/regex.h"
#include "formats/description.h"

namespace unquant {

/// The modules that a config tells loaders to leave unquantized. Loaders match its entries in
/// different ways, and a module counts as exempt if any of those ways would.
class Exemptions {
 public:
  explicit Exemptions(const Description& about);

  bool covers(std::string_view module) const;

 private:
  class Patterns {
   public:
    void add(std::string_view text, bool is_expression);

    /// Call it after the last `add`.
    void finish() { index_ = PatternIndex(patterns_); }

    bool match(const std::string& module) const;

   private:
    std::vector<PatternIndex::Pattern> patterns_;    // Expressions, and substrings or globs.
    std::vector<std::optional<Regex>> expressions_;  // For each of those.
    PatternIndex index_;
  };

  Patterns as_written_;
  Patterns unwrapped_;
};

}  // namespace unquant
