#include "decode/reference/reference.h"

#include <cassert>
#include <cmath>

#include "decode/element.h"
#include "decode/preconditions.h"

namespace unquant {
namespace {

/// For a value that is not finite in the output type: counts it, and says what to write.
template <class Out>
float settle(const Slice& slice, u64 row, u64 column, float value, bool saturate, Anomalies& seen) {
  const float stored = code_value(slice, row, column);
  if (is_nan(stored)) {
    ++seen.nans;
    return stored;
  }
  // Processors disagree on the sign of a NaN that arithmetic makes.
  if (is_nan(value)) value = float_of(quiet_nan_bits);

  const bool stored_finite = slice.coding.element == Element::f64
                                 ? std::isfinite(wide_code_at<double>(slice, row, column))
                                 : is_finite(stored);
  if (!stored_finite) {
    ++seen.infinities;
    return value;
  }
  ++seen.overflows;
  if (!is_finite(value)) ++seen.f32_overflows;
  return saturate ? std::copysign(float_of(Out::largest), value) : value;
}

}  // namespace

Anomalies decode_reference(const Slice& slice, const Rect& rect, const Output& output, void* out) {
  assert(meets_preconditions(slice, rect));
  const u64 row_step = slice.transposed ? 1 : rect.columns;
  const u64 column_step = slice.transposed ? rect.rows : 1;
  return with_output_type(output.dtype, [&]<class Out>(Out) {
    Anomalies seen;
    auto* values = static_cast<typename Out::Bits*>(out);
    for (u64 r = 0; r < rect.rows; ++r) {
      for (u64 c = 0; c < rect.columns; ++c) {
        float value = element_value(slice, rect.row + r, rect.column + c);
        if (magnitude_of(value) >= Out::overflow) {
          value = settle<Out>(slice, rect.row + r, rect.column + c, value, output.saturate, seen);
        }
        values[r * row_step + c * column_step] = Out::round(value);
      }
    }
    return seen;
  });
}

}  // namespace unquant
