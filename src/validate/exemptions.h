#pragma once

#include <unordered_set>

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
  struct Patterns {
    std::unordered_set<std::string> texts;  // Substrings or globs.
    std::vector<Regex> expressions;

    void add(std::string_view text, bool is_expression);
    bool match(const std::string& module) const;
  };

  Patterns as_written_;
  Patterns unwrapped_;
};

}  // namespace unquant
