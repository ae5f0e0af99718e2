#include "storage/medium.h"

#include <sys/mman.h>
#include <sys/vfs.h>

#include "base/buffer.h"
#include "storage/files.h"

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

Medium medium_of(const Path& path) {
  struct statfs status {};
  for (Path at = path; retry([&] { return statfs(at.c_str(), &status); }) != 0;
       at = folder_of(at)) {
    if (at == folder_of(at)) return Medium::disk;
  }
  switch (static_cast<u32>(status.f_type)) {
    case 0x0102'1994:  // tmpfs
    case 0x8584'58F6:  // ramfs
      return Medium::memory;
    case 0x0000'6969:  // NFS
    case 0x0000'517B:  // SMB
    case 0xFE53'4D42:  // SMB2
    case 0xFF53'4D42:  // CIFS
    case 0x0BD0'0BD0:  // Lustre
    case 0x00C3'6400:  // Ceph
    case 0x4750'4653:  // GPFS
    case 0x1983'0326:  // BeeGFS
    case 0xAAD7'AAEA:  // PanFS
    case 0x1803'1977:  // WekaFS
    case 0x0102'1997:  // 9p
      return Medium::network;
    case 0x6573'5546: return Medium::mount;
    default: return Medium::disk;
  }
}

}  // namespace unquant
