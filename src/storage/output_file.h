// New files, which several threads fill at offsets that a plan has fixed.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "base/buffer.h"
#include "base/threads.h"
#include "storage/files.h"

namespace unquant {

inline std::span<const u8> bytes_of(std::string_view text) {
  return {reinterpret_cast<const u8*>(text.data()), text.size()};
}

/// A new file that several threads fill at fixed offsets. It keeps little in the page cache.
class OutputFile {
 public:
  /// `durable` makes `finish` sync the data.
  OutputFile(Path path, Medium medium, bool durable, u32 permissions = usual_permissions);

  /// Reserves the file's space, and bypasses the page cache from now on, as far as the file system
  /// allows either. Every write but one that comes last, alone, must then be of whole sectors.
  void go_direct(u64 size);

  bool is_direct() const { return direct_; }

  void write(u64 offset, std::span<const u8> bytes);

  /// Closes the file. Only when this returns is the data known to be written.
  void finish();

 private:
  void write_all(u64 offset, std::span<const u8> bytes);
  void set_direct(bool direct);
  void write_behind();
  [[noreturn]] void fail_late() const;

  Path path_;
  Medium medium_;
  bool durable_;
  Descriptor file_;
  std::atomic<bool> direct_{false};
  std::atomic<u64> written_{0};
};

/// The blocks of all files that are being gathered.
class BlockPool {
 public:
  /// `block_bytes` is a whole number of sectors.
  BlockPool(u64 block_bytes, u64 blocks);

 private:
  friend class GatheredFile;

  void add_blocks(u64 count);

  u64 block_bytes_;
  std::deque<Buffer> memory_;
  std::vector<u8*> free_;
  u64 full_ = 0;      // The blocks that are being written or wait for that, and will then be free.
  std::mutex mutex_;  // Guards the files too.
  std::condition_variable changed_;
};

/// Writes a file in whole blocks, from pieces of any size. Direct I/O takes only whole sectors, an
/// object store takes only the next byte, and a write for each small tensor would cost more than
/// decoding it.
///
/// A file that is written `in_order` takes its blocks in order, so whoever holds its earliest
/// missing byte never waits for a later one. Each thread must then put its own pieces in order.
/// Any other file writes each block as soon as it is full. A block that is partly filled borders on
/// work that is under way, so there are few of them, and the pool grows if they take it all.
class GatheredFile {
 public:
  /// `writers` threads write full blocks, so that nobody waits for the device. With none, whoever
  /// fills a block writes it. With at most one, each write ends before the next begins.
  GatheredFile(OutputFile& file, u64 size, BlockPool& pool, u64 writers, bool in_order);
  GatheredFile(const GatheredFile&) = delete;
  GatheredFile& operator=(const GatheredFile&) = delete;
  ~GatheredFile();

  /// Waits if there is no block for the piece. Throws the failure of any earlier write.
  void put(u64 offset, std::span<const u8> bytes);

  /// After the last `put`: writes the last block, once all others are written.
  void flush();

 private:
  struct Block {
    u8* bytes;
    u64 missing;
  };
  using Lock = std::unique_lock<std::mutex>;

  Block& block_at(u64 index, Lock& lock);
  void mark_full(u64 index);
  bool can_write() const;
  void write_next(Lock& lock);
  void write_until_closed();

  OutputFile& file_;
  const u64 size_;
  BlockPool& pool_;
  const bool in_order_;
  const u64 last_;  // The index of the last block.

  std::map<u64, Block> blocks_;  // Those that have been taken, and whose write has not begun.
  std::set<u64> full_;
  u64 begun_ = 0;  // The number of writes.
  u64 writing_ = 0;
  bool closed_ = false;
  std::exception_ptr failure_;
  std::optional<ThreadGroup> writers_{std::in_place};
};

}  // namespace unquant
