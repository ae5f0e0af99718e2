// The names of a model's tensors: renaming them, unwrapping them, and selecting among them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/finding.h"
#include "base/text.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// A rule from --rename FROM=TO. Both sides have the same number of stars, and each star takes as
/// little text as it can, from the left.
struct RenameRule {
  std::string from;
  std::string to;

  /// Nothing unless `from` matches the whole of `name`.
  std::optional<std::string> apply(std::string_view name) const {
    return replace_stars(name, from, to);
  }
};

/// Applies rules in order, each to the result of the last, and remembers which have matched.
class Renamer {
 public:
  explicit Renamer(std::vector<RenameRule> rules)
      : rules_(std::move(rules)), used_(rules_.size()) {}

  bool empty() const { return rules_.empty(); }
  const std::vector<RenameRule>& rules() const { return rules_; }

  /// Renames a tensor, and marks the rules that matched as used.
  void rename(std::string& name);

  /// Like `rename`, for a name that is only mentioned, so no rule is marked as used.
  std::string renamed(std::string name) const;

  void report_unused(Findings& findings) const;

 private:
  std::vector<RenameRule> rules_;
  std::vector<bool> used_;
};

/// What torch.compile, DDP, FSDP and their like put into the names of a model saved through them.
struct Wrapping {
  std::vector<RenameRule> rules;  ///< Rules that remove the wrappers, if there are any.
  Location example;
};

Wrapping find_wrapping(std::span<const OutputTensor> tensors);

/// Whether a component of a name is one that only a wrapper adds.
bool is_wrapper_name(std::string_view component);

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

/// Decides which tensors --include and --exclude leave in the model.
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
