#pragma once

#include <span>
#include <stdexcept>

#include "base/buffer.h"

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

}  // namespace unquant
