// Dividing a run's memory among reading, decoding and writing.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>

#include "base/integers.h"
#include "engine/view.h"

namespace unquant {

/// What a run may use. None of it changes an output byte.
struct Resources {
  enum class Device : u8 { automatic, cpu, cuda };

  u64 threads = 0;     ///< 0: the CPUs that its affinity and its cgroups' quotas give the process.
  u64 max_memory = 0;  ///< 0: `default_memory_per_thread` for each thread.
  u64 chunk_rows = 0;
  Device device = Device::automatic;
  int device_index = 0;

  /// The CPU decodes a chunk of fewer values in the time that a GPU takes to answer at all.
  u64 least_gpu_values = 64 * KiB;

  /// `threads` or its default, as far as the limit on open files leaves room.
  u64 usable_threads() const;

  /// What bounds buffers that would by default take `wanted` bytes: `max_memory`, or else a part of
  /// the cgroup's memory. 0 if nothing does.
  u64 memory_limit(u64 wanted) const;
};

/// How far a run has come, for whoever shows it. Any thread may use it.
class Progress {
 public:
  std::atomic<u64> done{0};  ///< Bytes of dense data.
  std::atomic<u64> total{0};

  /// The shard that was begun last.
  std::string shard() const {
    const std::lock_guard lock(mutex_);
    return shard_;
  }
  void begin_shard(std::string_view name) {
    const std::lock_guard lock(mutex_);
    shard_ = name;
  }

 private:
  mutable std::mutex mutex_;
  std::string shard_;
};

/// How chunks get into their files.
enum class Writing : u8 {
  anywhere,  ///< Each at its own offset, or not at all.
  gathered,  ///< Into blocks, in several files at once.
  in_order,  ///< The same, and each file from its first byte to its last.
  direct,    ///< Into blocks that go straight to a disk, which one file keeps busy.
};

/// The size and shape of a job, which decide the device and the budget.
struct Workload {
  Workload() = default;

  /// `twins` are the second side of a comparison.
  explicit Workload(std::span<const ViewList> views, std::span<const ViewList> twins = {});

  u64 lists = 0;
  u64 tensors = 0;
  u64 sides = 1;
  u64 encoder_bytes = 0;  ///< What an encoder would like to have; 0 if nothing is encoded.
  u64 dense_bytes = 0;    ///< Of the first side.
  u64 decoded_bytes = 0;  ///< Those that are not just copied, of both.
  u64 stored_bytes = 0;
  u64 widest_band = 1;                  ///< A reader holds a slice of each segment of a band.
  std::array<u64, 2> largest_matrix{};  ///< Of each side: the stored bytes of a transposed one.
  u64 longest_strip = 0;                ///< The longest output row of a transposed matrix.
  Medium source = Medium::memory;       ///< The farthest.
  Writing writing = Writing::anywhere;
};

/// How stored bytes are brought in.
struct FetchLimits {
  u64 lanes = 1;
  u64 sides = 1;
  std::array<u64, 2> lane_bytes{};  ///< For the batches of each side.
  u64 batch_bytes = 0;              ///< As suits the medium.
  u64 read_bytes = 0;
  u64 readers = 0;      ///< Threads that read ahead,
  u64 ahead_bytes = 0;  ///< this far.
  u64 claim_units = 0;  ///< How much a worker takes at a time.
  bool drop_cache = false;
};

struct Budget {
  u64 threads = 1;
  FetchLimits fetch;
  ReadLimits read;
  u64 block_bytes = 0;  ///< Of gathered output.
  u64 blocks = 0;
};

/// `threads` are those that the run may use.
Budget divide_memory(const Resources& resources, u64 threads, const Workload& workload, bool gpu);

}  // namespace unquant
