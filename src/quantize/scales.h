// Scales as they are stored: where each lies, what it means, and what a group's new one is.
#pragma once

#include "quantize/kernels.h"
#include "quantize/options.h"
#include "quantize/weight.h"

namespace unquant::encode {

/// Where a cell starts in its tensor.
u64 cell_offset(const Parameter& grid, u64 matrix, u64 row, u64 column);

/// Reads stored scales back as the decoder does. `global` is ignored unless there are two levels.
void read_scales(const Weight& weight, const u8* stored, float global, std::span<float> scales);

/// Throws `Error` if REF has a scale that its format forbids. Returns the forbidden zeros.
u64 check_scales(const Weight& weight, std::span<const float> scales);

/// Decides on each of `treatments.size()` surveyed groups, and replaces those of the `stored`
/// scales that must change. Returns how many it chose to. Throws `Error` if a peak is not finite.
u64 choose_scales(const Weight& weight, ScaleMode mode, const Surveys& surveys, float global,
                  u8* stored, std::span<u8> treatments);

/// REF's global scales, of which there is one for each matrix or one for all.
std::vector<float> read_global_scales(const Weight& weight);

/// The global scale, as it will be stored, for a largest magnitude that is not zero.
float fit_global_scale(const Weight& weight, float peak);

/// The bytes of the tensor that holds these global scales.
std::vector<u8> store_global_scales(const Weight& weight, std::span<const float> globals);

[[noreturn]] void fail_not_finite(const OutputTensor& dense);
[[noreturn]] void fail_not_finite(const Weight& weight);

}  // namespace unquant::encode
