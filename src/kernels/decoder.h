#pragma once

#include <cstring>
#include <span>
#include <stdexcept>

#include "base/buffer.h"
#include "kernels/slice.h"

namespace unquant {

/// One block of memory for all the arrays of a slice, so that a single copy takes it to a GPU.
class Arena {
 public:
  static constexpr u64 alignment = 256;

  /// Room for the gaps that aligning a slice's arrays can leave.
  static constexpr u64 slack = 10 * alignment;

  /// Forgets all arrays, and makes room for `bytes` of new ones.
  void reset(u64 bytes) {
    buffer_.reserve(bytes);
    used_ = 0;
  }

  template <class T>
  std::span<T> allocate(u64 count) {
    const u64 start = round_up(used_, alignment);
    used_ = start + count * sizeof(T);
    if (used_ > buffer_.capacity()) throw std::logic_error("a slice outgrew its arena");
    return {reinterpret_cast<T*>(buffer_.data() + start), count};
  }

  u8* data() const { return buffer_.data(); }
  u64 used() const { return used_; }
  u64 capacity() const { return buffer_.capacity(); }

 private:
  Buffer buffer_;
  u64 used_ = 0;
};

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
