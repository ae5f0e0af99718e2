#pragma once

#include <cstdlib>
#include <memory>

#include "base/integers.h"

namespace unquant {

/// 4 KiB on x86-64, but 16 or 64 KiB on many aarch64 servers.
u64 page_size();

/// Backs a large block that is about to be filled with huge pages, to save faults and TLB misses.
void prefer_huge_pages(void* start, u64 bytes);

/// Hands the allocator's free pages back, so that large buffers do not come on top of them.
void release_freed_memory();

/// Page-aligned, uninitialised memory that is kept between uses and only ever grows.
class Buffer {
 public:
  /// Makes room for `bytes`. Growing discards the contents.
  u8* reserve(u64 bytes);

  u8* data() const { return data_.get(); }
  u64 capacity() const { return capacity_; }

 private:
  struct Free {
    void operator()(u8* memory) const { std::free(memory); }
  };

  std::unique_ptr<u8, Free> data_;
  u64 capacity_ = 0;
};

}  // namespace unquant
