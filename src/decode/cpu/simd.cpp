#include "decode/cpu/simd.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "core/buffer.h"
#include "decode/element.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "decode/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Only these targets convert F16 in hardware; Highway's emulation of it is not exact.
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)

HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

#include "decode/cpu/lanes.inc"
// Each of these builds on those above it.
#include "decode/cpu/sources.inc"
// Shortcuts for the commonest formats.
#include "decode/cpu/palettes.inc"
// The loops.
#include "decode/cpu/rows.inc"
// The choice among them.
#include "decode/cpu/choice.inc"
#include "decode/cpu/transpose.inc"

bool decode(const Slab& slab, const Rect& rect, DType dtype, void* out) {
  if (dtype == DType::BF16) return decode_as<Bf16>(slab, rect, static_cast<u16*>(out));
  if (dtype == DType::F16) return decode_as<F16>(slab, rect, static_cast<u16*>(out));
  return decode_as<F32>(slab, rect, static_cast<u32*>(out));
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE
namespace unquant {

std::span<const SimdTarget> simd_targets() {
  static const std::vector<SimdTarget> targets = [] {
    std::vector<SimdTarget> found;
    [[maybe_unused]] const i64 supported = hwy::SupportedTargets();
#if HWY_TARGETS & HWY_AVX3
    if (supported & HWY_AVX3) found.push_back({"avx512", N_AVX3::decode});
#endif
#if HWY_TARGETS & HWY_AVX2
    if (supported & HWY_AVX2) found.push_back({"avx2", N_AVX2::decode});
#endif
#if (HWY_TARGETS & HWY_NEON) && HWY_ARCH_ARM_A64
    if (supported & HWY_NEON) found.push_back({"neon", N_NEON::decode});
#endif
    return found;
  }();
  return targets;
}

}  // namespace unquant
#endif
