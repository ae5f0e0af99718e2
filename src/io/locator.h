// Paths that may be URLs.
#pragma once

#include "io/system.h"

namespace unquant {

/// `path` without "." and "..", by its spelling.
inline Path tidy(const Path& path) { return path.lexically_normal(); }

}  // namespace unquant
