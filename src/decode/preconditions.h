#pragma once

#include "decode/slice.h"

namespace unquant {

/// Whether kernels may decode `rect` of `slice`. They check none of this themselves, except that
/// builds with assertions, such as the sanitizer builds, assert it before every kernel.
bool meets_preconditions(const Slice& slice, const Rect& rect);

}  // namespace unquant
