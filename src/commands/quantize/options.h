#pragma once

#include "base/integers.h"

namespace unquant {

/// Which groups get a new scale: those that need one, none, or all.
enum class ScaleMode : u8 { automatic, keep, fresh };

}  // namespace unquant
