#pragma once

#include "core/integers.h"
#include "io/system.h"

namespace unquant {

/// Whether most of a file is known to be in the page cache, going by a few samples.
bool is_cached(const Descriptor& file, u64 size);

}  // namespace unquant
