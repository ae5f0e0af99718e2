// The workers of one run, on the device that was chosen for it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/reader.h"
#include "engine/task_queue.h"
#include "kernels/cuda/gpu.h"

namespace unquant {

/// What a run really used.
struct EngineReport {
  std::string device = "cpu";  ///< "cpu", "cuda:0", or "cuda:0+cpu" after a failure midway.
  std::string processor;       ///< The GPU's name, or the instruction set.
  u64 threads = 0;
  std::optional<cuda::ChunkCounts> chunks{};  ///< If a GPU was used.
};

class Engine {
 public:
  /// Throws `Error` if a device chosen by name cannot be used.
  Engine(const Resources& resources, const Workload& workload, Findings& findings);

  /// Divides the memory anew, for other work on the same device.
  void budget_for(const Workload& workload);
  const Budget& budget() const { return budget_; }

  /// Calls `consume` on every chunk of every view, from all workers at once; each worker's chunks
  /// of a list come in order. If a task fails, `recover` may accept its error by returning true;
  /// otherwise all stop and it is thrown.
  void stream(std::span<const ViewList> lists, const std::function<void(const Chunk&)>& consume,
              const std::function<bool(const Task&, const Error&)>& recover = {});

  /// Runs `work` on each worker. If one throws, the others are cancelled at their next
  /// `check_interrupt`, and that is thrown when all have ended.
  void run_workers(TaskQueue& queue, const std::function<void()>& work);

  RowReader make_reader() const;

  EngineReport report() const;

 private:
  void choose_device(u64 decoded_bytes, Findings& findings);

  Resources resources_;
  u64 usable_threads_;
  Budget budget_;
  std::unique_ptr<cuda::Gpu> gpu_;
};

}  // namespace unquant
