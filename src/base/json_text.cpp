#include "base/json_text.h"

#include <algorithm>
#include <optional>

#include "base/json.h"

namespace unquant {
namespace {

constexpr bool is_punctuation(char c) {
  return c == '{' || c == '}' || c == '[' || c == ']' || c == ':' || c == ',';
}

size_t skip_space(std::string_view text, size_t at) {
  return text.find_first_not_of(json_space, at);
}

size_t json_value_end(std::string_view text, size_t at) {
  size_t depth = 0;
  do {
    if (text[at] == '{' || text[at] == '[') ++depth;
    if (text[at] == '}' || text[at] == ']') --depth;
    at = json_token_end(text, at);
  } while (depth > 0);
  return at;
}

/// Where the value of `key` starts in the object at `open`. As in Python, the last such key counts.
std::optional<size_t> find_json_member(std::string_view text, size_t open, std::string_view key) {
  std::optional<size_t> found;
  for (size_t at = skip_space(text, open + 1); text[at] == '"';) {
    const size_t key_end = json_token_end(text, at);
    const size_t value = skip_space(text, skip_space(text, key_end) + 1);
    if (Json::parse(std::string(text.substr(at, key_end - at)), {}).string() == key) found = value;
    at = skip_space(text, json_value_end(text, value));
    if (text[at] == ',') at = skip_space(text, at + 1);
  }
  return found;
}

}  // namespace

size_t json_token_end(std::string_view text, size_t begin) {
  size_t end = begin;
  if (text[begin] != '"') {
    while (end < text.size() && text[end] != '"' && !is_punctuation(text[end]) &&
           !is_json_space(text[end]))
      ++end;
    return std::max(end, begin + 1);
  }
  for (++end; end < text.size() && text[end] != '"';) end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

size_t find_json_fault(std::string_view text,
                       const std::function<bool(std::string_view)>& is_valid_scalar) {
  enum class Next : char { value, key, colon, comma };
  Next next = Next::value;
  std::string closers;  // One for each container that is open.
  char previous = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    const char c = text[begin];
    if (is_json_space(c)) continue;
    const bool may_close = next == Next::comma || previous == '{' || previous == '[';
    previous = c;

    if (may_close && closers.ends_with(c)) {
      closers.pop_back();
      next = Next::comma;
    } else if (next == Next::comma && c == ',' && !closers.empty()) {
      next = closers.back() == '}' ? Next::key : Next::value;
    } else if (next == Next::colon && c == ':') {
      next = Next::value;
    } else if (next == Next::value && (c == '{' || c == '[')) {
      closers += c == '{' ? '}' : ']';
      next = c == '{' ? Next::key : Next::value;
    } else if ((next == Next::value || (next == Next::key && c == '"')) &&
               is_valid_scalar(text.substr(begin, end - begin))) {
      next = next == Next::key ? Next::colon : Next::comma;
    } else {
      return begin;
    }
  }
  return text.size();
}

std::string with_json_member(std::string_view text, std::string_view inside, std::string_view key,
                             std::string_view value) {
  size_t open = text.find('{');
  if (!inside.empty()) open = find_json_member(text, open, inside).value();
  std::string edited(text);
  if (const auto old = find_json_member(text, open, key))
    return edited.replace(*old, json_value_end(text, *old) - *old, value);

  // It comes first, and is indented as the member that did.
  const size_t first = skip_space(text, open + 1);
  std::string member(text.substr(open + 1, first - open - 1));
  member.append("\"").append(key).append("\": ").append(value).append(text[first] == '}' ? ""
                                                                                         : ",");
  return edited.insert(open + 1, member);
}

}  // namespace unquant
