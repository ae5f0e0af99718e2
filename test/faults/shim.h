// What the libraries for LD_PRELOAD share.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace shim {

using Line = std::array<char, size_t{2} * PATH_MAX>;

inline const char* setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

/// `name` as seen from the folder `descriptor`; with no name, the descriptor's own path.
inline Line full_path(int descriptor, const char* name) {
  Line path{};
  size_t length = 0;
  if (name[0] != '/') {
    std::array<char, 32> link{};
    std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", descriptor);
    const ssize_t got =
        readlink(descriptor == AT_FDCWD ? "/proc/self/cwd" : link.data(), path.data(), PATH_MAX);
    length = got < 0 ? 0 : static_cast<size_t>(got);
    if (name[0] != '\0') path[length++] = '/';
  }
  std::string_view(name).copy(path.data() + length, PATH_MAX - 2);
  return path;
}

/// Calls the definition of `symbol` that this library hides. Each library needs its own copy, since
/// the search starts from the caller.
template <class Result = int, class... Args>
static Result real(const char* symbol, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, symbol))(args...);
}

}  // namespace shim
