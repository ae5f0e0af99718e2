#pragma once

#include <cstring>
#include <span>

#include "kernels/arena.h"
#include "kernels/slice.h"

namespace unquant {

struct Decoded {
  std::span<const u8> bytes;
  Anomalies anomalies;
};

/// Copies rows that lie back to back to places that are `pitch` elements apart.
inline void copy_rows(const u8* from, const Rect& rect, DType dtype, u8* out, u64 pitch) {
  const u64 width = dtype_width(dtype);
  for (u64 r = 0; r < rect.rows; ++r)
    std::memcpy(out + r * pitch * width, from + r * rect.columns * width, rect.columns * width);
}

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

  /// Decodes a rectangle at once, into output rows that are `pitch` elements apart. Nothing may be
  /// waiting to be collected.
  virtual Anomalies decode_into(const Slice& slice, const Rect& rect, const Output& output, u8* out,
                                u64 pitch) {
    submit(slice, rect, output);
    const Decoded decoded = collect();
    copy_rows(decoded.bytes.data(), output_rect(slice, rect), output.dtype, out, pitch);
    return decoded.anomalies;
  }
};

}  // namespace unquant
