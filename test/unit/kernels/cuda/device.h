#pragma once

#include <cstdio>
#include <cstdlib>

#include "kernels/cuda/runtime.h"

namespace unquant::test {

/// The first GPU of whichever runtime is linked. With none, the whole program counts as skipped.
inline std::unique_ptr<cuda::Runtime> open_device() {
  constexpr int skipped = 77;
  try {
    return cuda::open_runtime(0);
  } catch (const cuda::Failure& failure) {
    std::fprintf(stderr, "SKIPPED: these tests need a GPU: %s\n", failure.what());
    std::_Exit(skipped);
  }
}

}  // namespace unquant::test
