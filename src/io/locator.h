// Paths that may be URLs.
#pragma once

#include <algorithm>
#include <cctype>
#include <string>

#include "io/system.h"

namespace unquant {

/// The "scheme://" that `text` starts with; empty if it is no URL.
inline std::string_view scheme_prefix(std::string_view text) {
  const auto in_scheme = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.';
  };
  const size_t length = text.find("://");
  if (length == std::string_view::npos || std::isalpha(static_cast<unsigned char>(text[0])) == 0 ||
      !std::ranges::all_of(text.substr(0, length), in_scheme))
    return {};
  return text.substr(0, length + 3);
}

inline bool is_url(const Path& path) { return !scheme_prefix(path.native()).empty(); }

/// `path` without "." and "..", by its spelling. A URL keeps its two slashes.
inline Path tidy(const Path& path) {
  const std::string prefix(scheme_prefix(path.native()));
  if (prefix.empty()) return path.lexically_normal();
  return prefix + Path(path.native().substr(prefix.size())).lexically_normal().native();
}

}  // namespace unquant
