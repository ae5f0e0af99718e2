// Scales as they are stored: where each lies, what it means, and what a group's new one is.
#pragma once

#include "kernels/encode/kernels.h"
#include "tensor/byte_ranges.h"
#include "tensor/encoding.h"

namespace unquant::encode {

/// Reads stored scales back as the decoder does. `global` is ignored unless there are two levels.
void read_scales(const Encoding& weight, const u8* stored, float global, std::span<float> scales);

/// A weight's global scale in REF and in the output. Both are 1 unless it has two levels.
struct GlobalScales {
  float before = 1;
  float after = 1;
};

/// No group has shrunk so far that it needs a new scale, unless its peak is under this many times
/// its scale.
float shrunk_limit(const Alphabet& alphabet);

/// Whether a group's values have shrunk so far that its `scale` in REF would waste their precision.
bool has_shrunk(const Alphabet& alphabet, u32 peak, u32 old_peak, float scale);

/// Decides on each surveyed group, and replaces those of the `stored` scales that must change.
/// Returns how many it refitted. Throws `Error` if a peak is not finite.
u64 choose_scales(const Encoding& weight, const Surveys& surveys, std::span<const float> old_scales,
                  GlobalScales global, u8* stored, std::span<u8> treatments);

/// REF's global scales, of which there is one for each matrix or one for all.
std::vector<float> read_global_scales(const Encoding& weight, const RangeReader& reference);

/// The global scale, as it will be stored, for a largest magnitude that is not zero.
float fit_global_scale(const Encoding& weight, float peak);

/// `global`, with its range doubled as often as it takes for `peak` not to be clipped. Halving the
/// block scales then leaves every value that fitted as it was.
float widen_global_scale(const Encoding& weight, float global, float peak);

/// The bytes of the tensor that holds these global scales.
std::vector<u8> store_global_scales(const Encoding& weight, std::span<const float> globals);

[[noreturn]] void fail_not_finite(const Encoding& weight);

/// For a weight that is dense in REF: gives `count` of its `stored` elements DENSE's `values`. One
/// that is unchanged keeps its bits. Throws `Error` if a changed one is not finite, or overflows.
void update_dense(const Encoding& weight, const u8* values, u64 count, u8* stored);

}  // namespace unquant::encode
