#pragma once

#include <string>
#include <string_view>

namespace unquant::cli {

/// The man page, or the completions for bash or zsh. Throws `Error` for any other `kind`.
std::string generate_manual(std::string_view kind);

}  // namespace unquant::cli
