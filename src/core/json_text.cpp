#include "core/json_text.h"

#include <algorithm>

namespace unquant {

size_t json_token_end(std::string_view text, size_t begin) {
  if (text[begin] != '"') {
    const size_t end = std::min(text.find_first_of("{}[]:,\" \t\r\n", begin), text.size());
    return std::max(end, begin + 1);
  }
  size_t position = begin + 1;
  while (position < text.size() && text[position] != '"')
    position += text[position] == '\\' ? 2 : 1;
  return std::min(position + 1, text.size());
}

}  // namespace unquant
