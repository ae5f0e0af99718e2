// Walking JSON text by position, for the jobs that a parsed tree cannot do.
#pragma once

#include <string_view>

namespace unquant {

inline constexpr std::string_view json_space = " \t\r\n";
inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";

/// Where the token at `begin` ends: a string, a bare word or number, or any other one character.
size_t json_token_end(std::string_view text, size_t begin);

}  // namespace unquant
