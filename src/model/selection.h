#pragma once

#include <string>
#include <vector>

#include "base/finding.h"

namespace unquant {

/// The globs given to one flag. `*` crosses dots. Remembers which of them have matched.
class Globs {
 public:
  explicit Globs(std::vector<std::string> patterns);

  bool empty() const { return patterns_.empty(); }
  /// Globs apply to a dense name with or without its set's label.
  bool match(const std::string& name, const std::string& qualified_name);

  /// Reports, as `code`, each glob that has matched nothing.
  void report_unused(std::string_view flag, Code code, Findings& findings) const;

 private:
  std::vector<std::string> patterns_;
  std::vector<bool> used_;
};

/// --include and --exclude.
class Selection {
 public:
  Selection(std::vector<std::string> include, std::vector<std::string> exclude)
      : include_(std::move(include)), exclude_(std::move(exclude)) {}

  bool is_partial() const { return !include_.empty() || !exclude_.empty(); }
  bool selects(const std::string& name, const std::string& qualified_name);
  void report_unused(Findings& findings) const;

 private:
  Globs include_;
  Globs exclude_;
};

}  // namespace unquant
