// Owners of what the runtime hands out.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/cuda/runtime.h"
#include "kernels/decoder.h"

namespace unquant::cuda {

/// Like `Buffer`, on the device.
class DeviceMemory {
 public:
  explicit DeviceMemory(Runtime& runtime) : runtime_(runtime) {}
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory() { release(); }

  u8* reserve(u64 bytes) {
    if (bytes > capacity_) {
      release();
      data_ = static_cast<u8*>(runtime_.allocate(bytes));
      capacity_ = bytes;
    }
    return data_;
  }

  u8* data() const { return data_; }

 private:
  void release() {
    if (data_) runtime_.release(std::exchange(data_, nullptr));
    capacity_ = 0;
  }

  Runtime& runtime_;
  u8* data_ = nullptr;
  u64 capacity_ = 0;
};

/// Keeps host memory pinned. The memory is ours, not the driver's, so it outlives any GPU failure.
class Pin {
 public:
  explicit Pin(Runtime& runtime) : runtime_(runtime) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { release(); }

  void hold(void* memory, u64 bytes) {
    runtime_.pin(memory, bytes);
    memory_ = memory;
  }

  void release() {
    if (memory_) runtime_.unpin(std::exchange(memory_, nullptr));
  }

 private:
  Runtime& runtime_;
  void* memory_ = nullptr;
};

/// Declare it after the memory that its work uses: it waits for that work before it goes.
class OwnedStream {
 public:
  explicit OwnedStream(Runtime& runtime) : runtime_(runtime), stream_(runtime.create_stream()) {}
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() {
    abandon();
    runtime_.destroy_stream(stream_);
  }

  Stream get() const { return stream_; }

  /// Waits until nothing queued can touch memory any more, whether or not it succeeded.
  void abandon() const noexcept {
    try {
      runtime_.wait(stream_);
    } catch (const Failure&) {
      return;
    }
  }

 private:
  Runtime& runtime_;
  Stream stream_;
};

/// `slice`, pointing into a copy of its arena at `copy`.
inline Slice moved_to(Slice slice, const Arena& arena, const u8* copy) {
  for_each_array(slice, [&]<class T>(const T*& array) {
    if (array)
      array =
          reinterpret_cast<const T*>(copy + (reinterpret_cast<const u8*>(array) - arena.data()));
  });
  return slice;
}

}  // namespace unquant::cuda
