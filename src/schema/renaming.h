// The rules by which transformers renames, and sometimes rearranges, the tensors that it loads.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "base/patterns.h"

namespace unquant {

/// What the loader does to the stored tensors that together fill one or several of a model's.
struct ConversionStep {
  enum class Action : u8 {
    stack,      ///< The tensors of each source, one for each expert, gain a first axis.
    join,       ///< The sources follow each other along `axis`.
    cut,        ///< The targets follow each other along `axis`.
    transpose,  ///< `axis` and `other_axis` are swapped,
    orient,     ///< but only if the shape is wrong as it is.
    reorder,    ///< Values move, and the shape stays.
    unknown,
  };

  Action action;
  i64 axis = 0;
  i64 other_axis = 0;
};

class RenamingRule {
 public:
  /// `module` is the path of the model that the rule is for, without `prefix`. A rule of the whole
  /// model has none.
  RenamingRule(const Json& rule, std::optional<std::string> module, std::string_view prefix);

  /// Renames `name` if the rule matches it, and returns which of the rule's sources it is.
  std::optional<size_t> apply(std::string& name) const;

  size_t source_count() const { return groups_.size(); }

  /// The names of all targets, given that of the first.
  std::vector<std::string> targets_beside(std::string_view first) const;

  bool does(ConversionStep::Action action) const;

  std::vector<ConversionStep> steps;  ///< Empty if the rule only renames.

 private:
  Regex pattern_;
  std::vector<size_t> groups_;  // The group of `pattern_` for each source.
  std::vector<std::string_view> targets_;
  std::vector<std::string> scopes_;  // A name must start with one of these.
};

}  // namespace unquant
