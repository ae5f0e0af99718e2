// Strings for and from people.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"

namespace unquant {

using Words = std::initializer_list<std::string_view>;
using Names = std::vector<std::string_view>;

std::string lowercase(std::string_view text);
bool contains(std::string_view text, std::string_view part);
bool contains_any(std::string_view text, Words parts);
bool is_among(std::string_view text, std::span<const std::string_view> choices);
bool is_digits(std::string_view text);

// These run many times for each tensor. They are inline so that they compare with constants.
inline bool is_one_of(std::string_view text, Words choices) {
  return std::ranges::find(choices, text) != choices.end();
}
inline bool ends_with_any(std::string_view text, Words suffixes) {
  return std::ranges::any_of(suffixes, [&](auto suffix) { return text.ends_with(suffix); });
}
inline bool starts_with_any(std::string_view text, Words prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

/// Whether `text` is `pattern`, in which each `*` stands for any text, and nothing else is special.
bool matches_stars(std::string_view text, std::string_view pattern);

/// If `text` matches `from` in that way: `to`, with each `*` of it replaced by the text that the
/// same star of `from` stood for. Each star takes as little text as it can, from the left.
std::optional<std::string> replace_stars(std::string_view text, std::string_view from,
                                         std::string_view to);

/// As a shell or Python's `fnmatch` would, except that `*` crosses slashes too.
bool matches_glob(const std::string& text, const std::string& glob);

/// The pieces between separators; always at least one.
std::vector<std::string_view> split(std::string_view text, char separator);

/// `text` without `suffix`, if it ends so.
std::optional<std::string> strip_suffix(std::string_view text, std::string_view suffix);

/// `text` without the spaces, tabs and line ends at its start, or at both of its ends.
std::string_view without_leading_space(std::string_view text);
std::string_view trimmed(std::string_view text);

/// What follows the last dot, or all of `name`.
std::string_view last_component(std::string_view name);

/// `name` up to and including its last dot.
inline std::string_view module_of(std::string_view name) {
  return name.substr(0, name.size() - last_component(name).size());
}

template <class Number>
std::string bytes_of_number(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

bool is_utf8(std::string_view text);

/// The length of the UTF-8 character that `text` starts with; 0 if it is malformed.
size_t utf8_length(std::string_view text);

/// Escapes control characters, direction controls and malformed UTF-8, so that a file can neither
/// drive a terminal nor reorder a line.
std::string printable(std::string_view text);

/// In quotes, and cut short if it is absurdly long.
std::string quote(std::string_view name);

/// `text` as one word of a suggested command: no shell expands, splits or runs any of it.
std::string shell_word(std::string_view text);

/// The same for a path, which must also not be taken for a flag.
std::string shell_path(std::string_view path);

std::string join(std::span<const std::string> items, std::string_view separator = ", ");

/// "a, b, c and 4 more"
std::string first_few(std::span<const std::string> items, size_t most = 3);

/// "1,234,567"
std::string with_commas(u64 number);

/// "1 shard", "2 shards"
std::string count_of(u64 number, std::string_view noun);

/// "1.50 GB", in powers of 1000.
std::string human_bytes(u64 bytes);

/// Digits and nothing else.
std::optional<u64> parse_count(std::string_view text);

/// "5GB", "5GiB", "500M", "1.5 gb" or plain bytes.
std::optional<u64> parse_size(std::string_view text);

}  // namespace unquant
