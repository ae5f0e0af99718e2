// The kernels of kernels.cuh, compiled for the host.
#pragma once

#include "kernels/cuda/runtime.h"

namespace unquant::test {

/// Runs every thread of the launch's grid. Throws `std::logic_error` on a misused barrier.
void launch_on_host(const cuda::Launch& launch);

/// Identifies the kernel that a launch runs.
const void* kernel_of(const cuda::Launch& launch);

/// Whether that is a fast kernel, and not the one that takes anything.
bool has_fast_kernel(const cuda::Launch& launch);

}  // namespace unquant::test
