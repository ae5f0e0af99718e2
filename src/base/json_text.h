// The tokens of JSON text, for the jobs that need their positions.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace unquant {

inline constexpr std::string_view json_space = " \t\r\n";
inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

constexpr bool is_json_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

/// Where the token at `begin` ends: a string, a bare word or number, or any other one character.
size_t json_token_end(std::string_view text, size_t begin);

/// The offset of the first token that cannot stand where it does, or the end of `text` if all can.
/// simdjson says what is wrong with a document, but not where.
size_t find_json_fault(std::string_view text,
                       const std::function<bool(std::string_view)>& is_valid_scalar);

}  // namespace unquant
