// Regular expressions and globs from configs, and an index of many of them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/integers.h"

namespace unquant {

// Regular expressions from configs, which were written for Python's `re`.

class Regex {
 public:
  explicit Regex(std::string_view python_pattern);

  /// Whether it matches at the start of `text`, as `re.match` does. Nothing if the pattern cannot
  /// be read, or takes too many steps.
  std::optional<bool> matches_start(std::string_view text) const;

  /// The first match anywhere in `text`, as `re.search` finds it, and then each of its groups.
  /// Empty if there is none.
  std::vector<std::optional<std::string_view>> search(std::string_view text) const;

 private:
  struct Compiled;
  std::shared_ptr<Compiled> compiled_;
};

// Finding the few patterns, among tens of thousands, that may match a name.
//
// Some configs have a pattern for every layer, and trying each on each layer would take quadratic
// time. But nearly every pattern has a stretch of plain text that all its matches contain. Those
// stretches go into a trie, and one walk over a name finds the patterns whose stretch it has.

class PatternIndex {
 public:
  enum class Syntax : u8 {
    regex,
    glob,  ///< Also right for text that is looked for as it stands.
  };

  struct Pattern {
    std::string_view text;
    Syntax syntax;
  };

  explicit PatternIndex(std::span<const Pattern> patterns = {});

  /// The positions, in order, of all patterns that match in `name`, and of some that do not.
  std::vector<size_t> candidates(std::string_view name) const;

 private:
  void collect(size_t node, std::string_view rest, std::vector<size_t>& found) const;

  std::unordered_map<u64, size_t> edges_;     // From a node and a character to the next node.
  std::vector<std::vector<size_t>> endings_;  // For each node, the patterns that end there.
};

}  // namespace unquant
