#include "io/page_cache.h"

#include <sys/mman.h>

#include "core/buffer.h"

namespace unquant {
namespace {

bool is_resident(const Descriptor& file, u64 offset) {
  void* page = mmap(nullptr, page_size(), PROT_READ, MAP_SHARED, file.number(),
                    static_cast<off_t>(round_down(offset, page_size())));
  if (page == MAP_FAILED) return false;
  unsigned char state = 0;
  const bool known = mincore(page, page_size(), &state) == 0;
  munmap(page, page_size());
  return known && (state & 1) != 0;
}

}  // namespace

bool is_cached(const Descriptor& file, u64 size) {
  // Of a file that we may not write, Linux calls every page resident, even one far past its end.
  if (is_resident(file, size + GiB)) return false;
  constexpr u64 samples = 8;
  u64 resident = 0;
  for (u64 i = 0; i < samples; ++i)
    resident += is_resident(file, size / (2 * samples) * (2 * i + 1)) ? 1 : 0;
  return resident > samples / 2;
}

}  // namespace unquant
