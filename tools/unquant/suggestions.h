// What a mistyped word may have been meant to be.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace unquant::cli {

/// "; did you mean 'convert'?" for the choice that `word` begins, or is a slip or two away from.
/// Empty if there is none.
std::string suggestion(std::string_view word, std::span<const std::string> choices);

}  // namespace unquant::cli
