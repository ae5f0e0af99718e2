// Byte ranges that are read together, in few large reads, and then shared by the threads that use
// them.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "storage/input.h"

namespace unquant {

/// Whether bytes are read for the only time in a run. Those that are read twice go through the page
/// cache, so that a disk gives them once.
enum class Pass : u8 { only, last, first };

struct Extent {
  const Input* file;
  Stripes stripes;
  bool spent = true;  ///< No later batch needs the bytes between the stripes.
  Pass pass = Pass::only;
  u64 position = 0;  ///< Of its stripes, back to back, in the batch's memory.
};

/// Which reads a batch makes, and where their bytes go.
struct BatchLayout {
  BatchLayout() = default;

  /// Merges neighbours and overlaps.
  explicit BatchLayout(std::vector<Extent> wanted);

  /// The most bytes of gaps and padding that a layout adds for each extent, if there are a few
  /// large ones, or many small ones.
  static constexpr u64 large_overhead = 16 * KiB;
  static constexpr u64 small_overhead = 768;

  std::vector<Extent> runs;     ///< One stripe each. By file and offset, and disjoint.
  std::vector<Extent> striped;  ///< By file and offset.
  u64 bytes = 0;                ///< A multiple of `sector_bytes`.
};

/// Rows of bytes in memory. At least 64 more bytes after the last may be read.
struct Window {
  const u8* data = nullptr;
  u64 pitch = 0;
};

class Batch {
 public:
  /// `memory` is aligned to a sector. `drop_cache` evicts what has been read from the page cache.
  Batch(BatchLayout layout, u8* memory, u64 read_bytes, bool drop_cache);

  bool empty() const { return layout_.bytes == 0; }
  bool has_unclaimed_reads() const;

  /// Makes one of the reads that nobody has begun, if there is one. `load` throws its failure.
  bool read_next();

  /// Makes the reads that nobody has begun, and waits for the others.
  void load();

  /// After `load`. Null unless the batch holds all of the stripes.
  Window find(const Input* file, const Stripes& stripes) const;

 private:
  void add_reads(const Extent& extent, u64 read_bytes);
  void perform(const Extent& read) const;

  BatchLayout layout_;
  u8* memory_;
  bool drop_cache_;
  std::vector<Extent> reads_;

  mutable std::mutex mutex_;
  std::condition_variable loaded_;
  size_t begun_ = 0;
  size_t ended_ = 0;
  std::exception_ptr failure_;
};

}  // namespace unquant
