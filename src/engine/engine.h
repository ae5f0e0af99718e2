// The workers of one run, on the device that was chosen for it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/encode/encoder.h"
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

/// What one thread works with. A job uses whichever parts it needs.
struct Worker {
  std::deque<Reader> readers;  ///< One for each side that is decoded.
  encode::Encoder encoder;
  const std::function<void(const Chunk&)>& consume;
};

class Engine {
 public:
  /// Throws `Error` if a device chosen by name cannot be used.
  Engine(const Resources& resources, const Workload& workload, Findings& findings);

  /// Divides the memory anew, for other work on the same device.
  void budget_for(const Workload& workload);
  const Budget& budget() const { return budget_; }

  using Consumer = std::function<void(const Chunk&)>;
  using Recovery = std::function<bool(const ViewRange&, const Error&)>;

  /// Calls `consume` on every chunk of every view, from all workers at once. If reading a range
  /// fails, `recover` may accept its error by returning true; otherwise all stop and it is thrown.
  ///
  /// One visit to a weight gives chunks of its codes and of its scales. But if the workload is
  /// written `in_order`, each worker's chunks of a list come in order, whatever that costs.
  void stream(std::span<const ViewList> lists, const Consumer& consume,
              const Recovery& recover = {});

  /// The same for a range of one view that is not encoded.
  void stream(const ViewRange& range, const Consumer& consume);

  /// Reads two lists of the same shapes in step, and calls `compare` on chunks of equal ranges.
  using Comparer = std::function<void(const Chunk&, const Chunk&)>;
  void zip(const ViewList& first, const ViewList& second, const Comparer& compare);

  EngineReport report() const;

 private:
  void run(std::span<const JobList> lists, size_t readers, const Consumer& consume,
           const Recovery& recover);
  void choose_device(u64 decoded_bytes, Findings& findings);

  Resources resources_;
  const Policy& policy_;
  bool in_order_ = false;
  u64 usable_threads_;
  Budget budget_;
  std::unique_ptr<cuda::Gpu> gpu_;
};

}  // namespace unquant
