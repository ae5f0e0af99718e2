// Highway builds each kernel once for every instruction set. This picks the build to run.
#pragma once

#include <string_view>

namespace unquant {

/// `isa` is the name of a `SimdTarget`. Null for any other, where the plain reference runs.
template <class Kernel>
Kernel choose_build(std::string_view isa, Kernel avx512, Kernel avx2, Kernel neon) {
  if (isa == "avx512") return avx512;
  if (isa == "avx2") return avx2;
  return isa == "neon" ? neon : nullptr;
}

}  // namespace unquant

/// The last three arguments of `choose_build`, for a function in `HWY_NAMESPACE`.
#define UNQUANT_BUILDS(NAME) HWY_CHOOSE_AVX3(NAME), HWY_CHOOSE_AVX2(NAME), HWY_CHOOSE_NEON(NAME)
