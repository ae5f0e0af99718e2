// A loop whose turns mostly wait, and so are taken at the same time.
#pragma once

#include <functional>

#include "core/integers.h"

namespace unquant {

/// Enough small reads at once to hide the round trips to far storage.
inline constexpr u64 far_readers = 16;

/// Calls `task(i)` for each i below `count`, on up to `threads` threads, of which the caller's is
/// one. The first task to throw cancels the others, and its exception is the one that comes out.
void for_each_in_parallel(u64 count, u64 threads, const std::function<void(u64)>& task);

}  // namespace unquant
