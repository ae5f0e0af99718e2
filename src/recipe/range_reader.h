#pragma once

#include "core/buffer.h"
#include "recipe/byte_ranges.h"

namespace unquant {

/// One worker's reads of parameters. The slices of a weight come back to the same scales and tables
/// again and again, so those that fit are read whole and kept until another weight needs the room.
class RangeReader {
 public:
  explicit RangeReader(u64 budget) : budget_(budget) {}

  /// Declares what will be read next. Tensors that are neighbours in a file come in one read.
  void expect(std::span<const ByteRange> ranges);

  /// The stripes of `range`, back to back. They are valid until the next call.
  std::span<const u8> read(const ByteRange& range);

 private:
  struct Kept {
    const StoredTensor* tensor;
    u64 position = 0;  ///< In `kept_bytes_`.
  };

  const Kept* find(const StoredTensor* tensor) const;

  u64 budget_;
  std::vector<Kept> kept_;
  std::vector<Kept> wanted_;
  Buffer kept_bytes_;
  Buffer scratch_;
};

}  // namespace unquant
