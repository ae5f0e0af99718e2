// What kind of storage a file is on, which decides how it is best read and written.
#pragma once

#include "base/integers.h"
#include "storage/files.h"

namespace unquant {

/// Whether most of a file is known to be in the page cache, going by a few samples.
bool is_cached(const Descriptor& file, u64 size);

/// In order of distance.
enum class Medium : u8 {
  memory,   ///< tmpfs, or a disk's file that is in the page cache.
  disk,     ///< This machine's own.
  network,  ///< NFS, SMB and cluster file systems.
  mount,    ///< FUSE, which is how object stores are mounted.
  web,
};

/// Whether a read costs a round trip, so that many large ones must be under way at once.
constexpr bool is_far(Medium medium) { return medium >= Medium::network; }

/// The largest that direct I/O asks offsets, lengths and addresses to be multiples of.
inline constexpr u64 sector_bytes = 4 * KiB;

/// Smaller transfers go through the page cache, which merges them.
inline constexpr u64 least_direct_bytes = 256 * KiB;

/// That of the file system which holds `path`, or its nearest parent that exists.
Medium medium_of(const Path& path);

}  // namespace unquant
