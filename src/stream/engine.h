// The workers of one run, on the device that was chosen for it.
#pragma once

#include <memory>
#include <string>

#include "decode/cuda/gpu.h"
#include "stream/resources.h"
#include "stream/row_reader.h"
#include "stream/task_queue.h"

namespace unquant {

/// What a run really used.
struct EngineReport {
  std::string device = "cpu";  ///< "cpu", "cuda:0", or "cuda:0+cpu" after a failure midway.
  std::string processor;       ///< The GPU's name, or the instruction set.
  u64 threads = 0;
};

/// The size of a job, which decides the device and how memory is divided.
struct Workload {
  Workload() = default;
  explicit Workload(std::span<const ViewList> lists);

  u64 dense_bytes = 0;
  u64 decoded_bytes = 0;  ///< Those of `dense_bytes` that are not just copied.
  u64 stored_bytes = 0;
  u64 widest_band = 1;  ///< A reader holds a slice of each segment of a band.
};

class Engine {
 public:
  /// Each worker will have `readers_per_worker` readers. Throws `Error` if a device chosen by name
  /// cannot be used.
  Engine(const Resources& resources, const Workload& workload, Findings& findings,
         u64 readers_per_worker = 1);

  /// Calls `consume` on every chunk of every view, from all workers at once. If a task fails,
  /// `recover` may accept its error by returning true; otherwise all stop and it is thrown.
  void stream(std::span<const ViewList> lists, const std::function<void(const Chunk&)>& consume,
              const std::function<bool(const Task&, const Error&)>& recover = {});

  /// Runs `work` on each worker. If one throws, closes `queue` and throws that when all have ended.
  void run_workers(TaskQueue& queue, const std::function<void()>& work);

  RowReader make_reader() const;
  const ReadLimits& limits() const { return limits_; }

  /// Throws if this worker should stop: on a signal, or because another has failed.
  void check_running() const;

  EngineReport report() const;

 private:
  void choose_device(const Resources& resources, u64 decoded_bytes, Findings& findings);

  u64 threads_ = 1;
  ReadLimits limits_;
  std::unique_ptr<cuda::Gpu> gpu_;
  int device_index_ = 0;
  std::atomic<bool> failed_{false};
};

/// Below this many decoded bytes for each worker, `--device auto` does not touch the driver.
inline constexpr u64 gpu_worthwhile_bytes = 64 * GiB;

}  // namespace unquant
