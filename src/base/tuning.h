// The sizes and counts that decide how fast a run is. None of them changes an output byte.
#pragma once

#include "base/integers.h"

namespace unquant {

/// Small reads that are under way at once, to hide the round trips to far storage.
inline constexpr u64 far_readers = 16;

}  // namespace unquant
