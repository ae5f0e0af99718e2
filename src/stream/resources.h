// What a run may use. None of it changes an output byte.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "core/integers.h"

namespace unquant {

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

inline constexpr u64 default_memory_per_thread = 32 * MiB;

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

}  // namespace unquant
