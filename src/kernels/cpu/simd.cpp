#include "kernels/cpu/simd.h"

#include <cassert>
#include <vector>

#include "kernels/reference.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/transpose-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

bool decode(const Slice& slice, const Rect& rect, DType dtype, void* out, u64 pitch) {
  assert(meets_preconditions(slice, rect));
  if (dtype == DType::BF16) return decode_as<Bf16>(slice, rect, static_cast<u16*>(out), pitch);
  if (dtype == DType::F16) return decode_as<F16>(slice, rect, static_cast<u16*>(out), pitch);
  return decode_as<F32>(slice, rect, static_cast<u32*>(out), pitch);
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE
namespace unquant {

/// The compiler is asked what the processor has. To ask Highway would link its shared library,
/// which in version 1.0 spends 3 ms of every start on calibrating a timer.
std::span<const SimdTarget> simd_targets() {
  static const std::vector<SimdTarget> targets = [] {
    std::vector<SimdTarget> found;
#if HWY_TARGETS & HWY_AVX3
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw"))
      found.push_back({"avx512", N_AVX3::decode});
#endif
#if HWY_TARGETS & HWY_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2"))
      found.push_back({"avx2", N_AVX2::decode});
#endif
#if (HWY_TARGETS & HWY_NEON) && HWY_ARCH_ARM_A64
    found.push_back({"neon", N_NEON::decode});
#endif
    return found;
  }();
  return targets;
}

}  // namespace unquant
#endif
