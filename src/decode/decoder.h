#pragma once

#include <span>

#include "decode/arena.h"
#include "decode/slice.h"

namespace unquant {

struct Decoded {
  std::span<const u8> bytes;
  Anomalies anomalies;
};

/// One worker's way to a processor. It owns the buffers, and hands results back in order.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  /// How many rectangles may be submitted and not yet collected.
  virtual size_t depth() const = 0;

  /// Whether a slice may point outside its arena, at memory that lasts until it is collected.
  virtual bool reads_in_place() const { return false; }

  /// Memory for the next slice. Call it only when there is room to submit.
  virtual Arena& next_arena(u64 bytes) = 0;

  /// Starts on a rectangle of the slice that lies in the latest arena.
  virtual void submit(const Slice& slice, const Rect& rect, const Output& output) = 0;

  /// The oldest result, valid until the next call to this decoder.
  virtual Decoded collect() = 0;
};

}  // namespace unquant
