#include "base/patterns.h"

#include <algorithm>
#include <cctype>
#include <string>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/text.h"

namespace unquant {
namespace {

/// Python reads `{,2}` and `{,}` as repeats from zero. PCRE2 reads them as text.
std::string with_lower_bounds(std::string_view pattern) {
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char c = pattern[i];
    result += c;
    if (c == '\\' && i + 1 < pattern.size()) {
      result += pattern[++i];
    } else if (c == '[' || c == ']') {
      in_class = c == '[';
    } else if (!in_class && pattern.substr(i).starts_with("{,")) {
      const size_t end = pattern.find_first_not_of("0123456789", i + 2);
      if (end != std::string_view::npos && pattern[end] == '}') result += '0';
    }
  }
  return result;
}

}  // namespace

struct Regex::Compiled {
  std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match{nullptr,
                                                                       pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> limits{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};

  int run(std::string_view text, u32 options) const {
    return pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0,
                       options, match.get(), limits.get());
  }
};

Regex::Regex(std::string_view python_pattern) : compiled_(std::make_shared<Compiled>()) {
  const std::string pattern = with_lower_bounds(python_pattern);

  // A module's name has about a hundred characters, and no honest pattern needs more steps for it.
  constexpr unsigned most_steps = 100'000;
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                      0, &error, &offset, nullptr));
  if (!compiled_->code) return;
  compiled_->match.reset(pcre2_match_data_create_from_pattern(compiled_->code.get(), nullptr));
  if (!compiled_->match || !compiled_->limits) throw std::bad_alloc();
  pcre2_set_match_limit(compiled_->limits.get(), most_steps);
}

std::optional<bool> Regex::matches_start(std::string_view text) const {
  if (!compiled_->code) return std::nullopt;
  const int result = compiled_->run(text, PCRE2_ANCHORED);
  if (result < 0 && result != PCRE2_ERROR_NOMATCH) return std::nullopt;
  return result >= 0;
}

std::vector<std::optional<std::string_view>> Regex::search(std::string_view text) const {
  const int count = compiled_->code ? compiled_->run(text, 0) : 0;
  if (count <= 0) return {};
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(compiled_->match.get());
  std::vector<std::optional<std::string_view>> groups(static_cast<size_t>(count));
  for (size_t i = 0; i < groups.size(); ++i) {
    if (bounds[2 * i] != PCRE2_UNSET)
      groups[i] = text.substr(bounds[2 * i], bounds[2 * i + 1] - bounds[2 * i]);
  }
  return groups;
}

namespace {

/// Stands in a stretch for any one character.
constexpr char any_character = '\0';

/// A longer stretch would select no better, and the trie is walked by recursion.
constexpr size_t longest_stretch = 200;

/// Texts that every match of a pattern contains.
using Stretches = std::vector<std::string>;

u64 edge_key(size_t node, char c) { return u64{node} << 8 | static_cast<u8>(c); }

Stretches stretches_of_glob(std::string_view glob) {
  Stretches stretches(1);
  for (const char c : glob.substr(0, glob.find_first_of("[\\"))) {
    if (c == '*') {
      stretches.emplace_back();
    } else {
      stretches.back() += c == '?' ? any_character : c;
    }
  }
  return stretches;
}

/// The position of the bracket that closes the class which opens at `open`.
size_t end_of_class(std::string_view regex, size_t open) {
  size_t at = open + (regex.substr(open).starts_with("[^") ? 2 : 1);
  for (const size_t first = at; at < regex.size() && (regex[at] != ']' || at == first); ++at) {
    if (regex[at] == '\\') ++at;
  }
  return at;
}

/// Groups are passed over. Any syntax that is not understood gives no stretch, which is safe.
Stretches stretches_of_regex(std::string_view regex) {
  if (contains_any(regex, {"(*", "[:"})) return {};
  Stretches stretches(1);
  size_t depth = 0;
  for (size_t at = 0; at < regex.size(); ++at) {
    char c = regex[at];
    if (c == '\\') {
      c = ++at < regex.size() ? regex[at] : '0';
      if (std::isalnum(static_cast<u8>(c)) != 0) {
        if (!contains("dDwWsS", {&c, 1})) return {};
        c = any_character;
      }
    } else if (c == '[' || c == '.') {
      if (c == '[') at = end_of_class(regex, at);
      c = any_character;
    } else if (contains("()|^$*+?{", {&c, 1})) {
      const std::string_view rest = regex.substr(at);
      const bool may_set_flags = rest.starts_with("(?") && !rest.starts_with("(?:");
      if (may_set_flags || ((c == '|' || c == ')') && depth == 0)) return {};
      if (c == '(') ++depth;
      if (c == ')') --depth;
      if (c == '{') at = regex.find_first_not_of("0123456789,", at + 1);
      if (c == '{' && (at == std::string_view::npos || regex[at] != '}')) return {};
      // What is repeated may be absent.
      if (contains("*+?{", {&c, 1}) && !stretches.back().empty()) stretches.back().pop_back();
      stretches.emplace_back();
      continue;
    }
    if (depth == 0) stretches.back() += c;
  }
  return stretches;
}

}  // namespace

PatternIndex::PatternIndex(std::span<const Pattern> patterns) : endings_(1) {
  std::vector<Stretches> all;
  std::unordered_map<std::string, size_t> uses;
  for (const auto& [text, syntax] : patterns) {
    Stretches& stretches = all.emplace_back(syntax == Syntax::regex ? stretches_of_regex(text)
                                                                    : stretches_of_glob(text));
    std::erase(stretches, "");
    for (std::string& stretch : stretches) {
      stretch.resize(std::min(stretch.size(), longest_stretch));
      ++uses[stretch];
    }
  }

  for (size_t i = 0; i < all.size(); ++i) {
    // The stretch that the fewest patterns share tells this one from them best.
    const auto best = std::ranges::min_element(all[i], {}, [&](const std::string& stretch) {
      return std::pair(uses.at(stretch), longest_stretch - stretch.size());
    });
    size_t node = 0;
    for (const char c : best == all[i].end() ? std::string_view() : *best) {
      node = edges_.try_emplace(edge_key(node, c), endings_.size()).first->second;
      if (node == endings_.size()) endings_.emplace_back();
    }
    endings_[node].push_back(i);
  }
}

std::vector<size_t> PatternIndex::candidates(std::string_view name) const {
  std::vector<size_t> found = endings_.front();
  for (size_t start = 0; start < name.size() && !edges_.empty(); ++start)
    collect(0, name.substr(start), found);
  std::ranges::sort(found);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

void PatternIndex::collect(size_t node, std::string_view rest, std::vector<size_t>& found) const {
  const auto follow = [&](char c) {
    const auto edge = edges_.find(edge_key(node, c));
    if (edge == edges_.end()) return;
    std::ranges::copy(endings_[edge->second], std::back_inserter(found));
    if (rest.size() > 1) collect(edge->second, rest.substr(1), found);
  };
  follow(any_character);
  if (rest.front() != any_character) follow(rest.front());
}

}  // namespace unquant
