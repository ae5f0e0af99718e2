#include "base/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

namespace unquant {

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool contains_any(std::string_view text, Words parts) {
  return std::ranges::any_of(parts, [&](auto part) { return contains(text, part); });
}

bool matches_stars(std::string_view text, std::string_view pattern) {
  return replace_stars(text, pattern, {}).has_value();
}

std::optional<std::string> replace_stars(std::string_view text, std::string_view from,
                                         std::string_view to) {
  const auto take_to_star = [](std::string_view& rest) {
    const std::string_view piece = rest.substr(0, rest.find('*'));
    rest.remove_prefix(piece.size());
    return piece;
  };
  const std::string_view start = take_to_star(from);
  if (from.empty() ? text != start : !text.starts_with(start)) return std::nullopt;
  text.remove_prefix(start.size());

  std::string result(take_to_star(to));
  while (!from.empty()) {
    from.remove_prefix(1);
    const std::string_view piece = take_to_star(from);
    if (from.empty() && !text.ends_with(piece)) return std::nullopt;
    const size_t at = from.empty() ? text.size() - piece.size() : text.find(piece);
    if (at == std::string_view::npos) return std::nullopt;
    if (!to.empty()) {
      to.remove_prefix(1);
      result.append(text.substr(0, at)).append(take_to_star(to));
    }
    text.remove_prefix(at + piece.size());
  }
  return result;
}

bool matches_glob(const std::string& text, const std::string& glob) {
  return fnmatch(glob.c_str(), text.c_str(), 0) == 0;
}

bool is_among(std::string_view text, std::span<const std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

bool is_digits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) { return c >= '0' && c <= '9'; });
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t end = 0; end != std::string_view::npos;
       text.remove_prefix(std::min(end + 1, text.size()))) {
    end = text.find(separator);
    pieces.push_back(text.substr(0, end));
  }
  return pieces;
}

std::optional<std::string> strip_suffix(std::string_view text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return std::nullopt;
  return std::string(text.substr(0, text.size() - suffix.size()));
}

std::string_view without_leading_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

std::string_view trimmed(std::string_view text) {
  return without_leading_space(text.substr(0, text.find_last_not_of(" \t\r\n") + 1));
}

std::string_view last_component(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_utf8(std::string_view text) { return simdjson::validate_utf8(text.data(), text.size()); }

size_t utf8_length(std::string_view text) {
  const auto length = static_cast<size_t>(std::countl_one(static_cast<u8>(text.front())));
  if (length == 0) return 1;
  return is_utf8(text.substr(0, length)) ? length : 0;
}

namespace {

/// `character` is one valid UTF-8 sequence.
bool is_control(std::string_view character) {
  u32 code = static_cast<u8>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char c : character.substr(1)) code = code << 6 | (static_cast<u8>(c) & 0x3FU);
  const auto within = [&](u32 first, u32 last) { return code >= first && code <= last; };
  // After C0 and C1: the direction marks, line separators, embeddings, overrides and isolates.
  return code < 0x20 || within(0x7F, 0x9F) || code == 0x061C || within(0x200E, 0x200F) ||
         within(0x2028, 0x202E) || within(0x2066, 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    const std::string_view character = text.substr(0, std::max<size_t>(length, 1));
    if (length == 0 || is_control(character)) {
      for (const char c : character) result += fmt::format("\\x{:02x}", static_cast<u8>(c));
    } else {
      result += character;
    }
    text.remove_prefix(character.size());
  }
  return result;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           contains("_-./:,+@", {&c, 1});
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  // Control characters cannot be shown, so they are spelled as bash, zsh and POSIX 2024 read them.
  const bool spelled = printable(text) != text;
  std::string word;
  for (const char c : text) {
    if (c == '\'') {
      word += spelled ? "\\x27" : R"('\'')";
    } else if (c == '\\' && spelled) {
      word += "\\x5c";
    } else {
      word += c;
    }
  }
  return fmt::format("{}'{}'", spelled ? "$" : "", printable(word));
}

std::string shell_path(std::string_view path) {
  return shell_word(fmt::format("{}{}", path.starts_with('-') ? "./" : "", path));
}

std::string quote(std::string_view name) {
  constexpr size_t longest = 300;
  return fmt::format("'{}{}'", name.substr(0, longest), name.size() > longest ? "..." : "");
}

std::string join(std::span<const std::string> items, std::string_view separator) {
  return fmt::to_string(fmt::join(items, separator));
}

std::string first_few(std::span<const std::string> items, size_t most) {
  if (items.size() <= most) return join(items);
  return fmt::format("{} and {} more", join(items.first(most)), with_commas(items.size() - most));
}

std::string with_commas(u64 number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string count_of(u64 number, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(number), noun, number == 1 ? "" : "s");
}

std::string human_bytes(u64 bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::string_view prefixes = "kMGTPE";
  double value = static_cast<double>(bytes) / 1000;
  size_t prefix = 0;
  for (; value >= 999.5; ++prefix) value /= 1000;
  const int decimals = value < 9.995 ? 2 : value < 99.95 ? 1 : 0;
  return fmt::format("{:.{}f} {}B", value, decimals, prefixes[prefix]);
}

std::optional<u64> parse_count(std::string_view text) {
  u64 value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

std::optional<u64> parse_size(std::string_view text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number, std::chars_format::fixed);
  if (parsed.ec != std::errc()) return std::nullopt;

  std::string unit = lowercase({parsed.ptr, end});
  unit.erase(0, unit.find_first_not_of(' '));
  if (unit.ends_with('b')) unit.pop_back();
  if (!unit.empty()) {
    const size_t power = std::string_view("kmgtp").find(unit[0]);
    const bool binary = unit.substr(1) == "i";
    if (power == std::string_view::npos || (unit.size() > 1 && !binary)) return std::nullopt;
    number *= std::pow(binary ? 1024.0 : 1000.0, static_cast<double>(power + 1));
  }
  if (!(number >= 1 && number < 0x1p63)) return std::nullopt;
  return static_cast<u64>(std::llround(number));
}

}  // namespace unquant
