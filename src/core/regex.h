// Regular expressions from configs, which were written for Python's `re`.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

namespace unquant {

class Regex {
 public:
  explicit Regex(std::string_view python_pattern);

  /// Whether it matches at the start of `text`, as `re.match` does. Nothing if the pattern cannot
  /// be read, or takes too many steps.
  std::optional<bool> matches_start(std::string_view text) const;

 private:
  struct Compiled;
  std::shared_ptr<Compiled> compiled_;
};

}  // namespace unquant
