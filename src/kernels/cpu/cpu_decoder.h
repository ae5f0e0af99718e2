#pragma once

#include <memory>
#include <string_view>

#include "kernels/decoder.h"

namespace unquant {

/// The instruction set in use: the best there is, or the one that UNQUANT_SIMD names.
/// Throws `Error` if that one cannot run here.
std::string_view simd_name();

/// Gives the bytes and counts of `decode_reference`, faster.
Anomalies decode_on_cpu(const Slice& slice, const Rect& rect, const Output& output, void* out);

/// Converts an array of any float type.
Anomalies cast_floats(DType from, const void* values, u64 count, DType to, void* out);

/// The NaNs and infinities among dense floats. Other types have none.
Anomalies count_non_finite(DType dtype, std::span<const u8> bytes);

std::unique_ptr<Decoder> make_cpu_decoder();

}  // namespace unquant
