// Gathering a weight's new values from the dense tensors that hold them, in the weight's own order.
#pragma once

#include "engine/reader.h"

namespace unquant::encode {

/// A rectangle of one matrix of a weight.
struct Area {
  u64 matrix = 0;
  Rect rect;  ///< In dense orientation.
  /// It is a small sample, so nothing around it is read, even where that would be quicker.
  bool is_sample = false;
};

/// Whether a few of the weight's values need bytes from all over a stored matrix.
bool has_scattered_values(const Encoding& weight);

/// Adds the stored bytes that the values of `area` are made from.
void add_value_extents(const Encoding& weight, const Area& area, std::vector<Extent>& extents);

/// For one thread.
class Gatherer {
 public:
  explicit Gatherer(const Policy& policy) : policy_(policy) {}

  /// The values, which are valid until the next call. Throws `Error` if a finite one overflows the
  /// weight's `dtype`, or lies under a scale of zero that is not allowed.
  Rows<const u8> gather(const Encoding& weight, const Area& area, Reader& reader,
                        const Batch* batch);

  u64 zero_scales = 0;  ///< Those that it has met, for its owner to reset.

 private:
  const Policy& policy_;
  RangeReader stored_;
  Buffer values_;
  Buffer window_;
};

}  // namespace unquant::encode
