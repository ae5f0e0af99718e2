#pragma once

#include "plan/plan.h"

namespace unquant {

/// Names the bytes that `plan` will produce. It covers the plan and the sources' headers, sizes and
/// modification times, but no path, device or inode, so every machine of a cluster gets the same.
std::string fingerprint(const Plan& plan, const Checkpoint& source);

}  // namespace unquant
