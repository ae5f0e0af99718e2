#include "base/json_text.h"

#include <algorithm>
#include <optional>

namespace unquant {
namespace {

constexpr bool is_punctuation(char c) {
  return c == '{' || c == '}' || c == '[' || c == ']' || c == ':' || c == ',';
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

}  // namespace unquant
