#pragma once

#include "core/buffer.h"
#include "io/batch.h"
#include "recipe/byte_ranges.h"

namespace unquant {

/// One worker's way to stored bytes: in its task's batch, or, where memory is too short for a batch
/// to hold them, in their file.
class RangeReader {
 public:
  void use(const Batch* batch) { batch_ = batch; }
  bool has_batch() const { return batch_ && !batch_->empty(); }

  /// Where `range` lies in the batch; null if it does not.
  Window find(const ByteRange& range) const;

  /// Puts the stripes of `range`, back to back, at `out`.
  void copy(const ByteRange& range, u8* out) const;

  /// The stripes of `range`, back to back. They are valid until the next call.
  std::span<const u8> read(const ByteRange& range);

 private:
  const Batch* batch_ = nullptr;
  Buffer scratch_;
};

}  // namespace unquant
