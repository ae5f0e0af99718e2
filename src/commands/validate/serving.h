// What would go wrong for those who load a quantized checkpoint as it is. None of it affects the
// dense weights, so only `validate` looks.
#pragma once

#include <optional>

#include "base/patterns.h"
#include "formats/description.h"
#include "model/model.h"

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

/// Holds the config and the index against the tensors. Reads no data.
void check_serving(const ModelSet& set, Findings& findings);

/// Reads the activation scales.
void scan_activation_scales(const ModelSet& set, Findings& findings);

}  // namespace unquant
