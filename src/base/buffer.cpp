#include "base/buffer.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace unquant {
namespace {

// The size of a huge page where ordinary ones have 4 KiB. Elsewhere, asking for it has no effect.
constexpr u64 huge_page = 2 * MiB;

}  // namespace

u64 page_size() {
  static const auto size = static_cast<u64>(sysconf(_SC_PAGESIZE));
  return size;
}

void prefer_huge_pages(void* start, u64 bytes) {
  size_t room = bytes;
  if (std::align(huge_page, huge_page, start, room))
    madvise(start, round_down(room, huge_page), MADV_HUGEPAGE);
}

void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

u8* Buffer::reserve(u64 bytes) {
  if (bytes <= capacity_) return data();
  // A buffer owns whole pages: the kernel rounds the advice below up to one, and so does pinning.
  const u64 alignment = bytes >= huge_page ? huge_page : page_size();
  const u64 size = round_up(bytes, page_size());

  // Without the advice the allocator could keep the old pages resident beside the new ones.
  if (data_) madvise(data(), capacity_, MADV_DONTNEED);
  data_.reset();
  capacity_ = 0;

  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
  // Transposing kernels stride across a whole buffer. With small pages, each step misses the TLB.
  prefer_huge_pages(memory, size);
  data_.reset(static_cast<u8*>(memory));
  capacity_ = size;
  return data();
}

}  // namespace unquant
