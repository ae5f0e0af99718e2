#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "base/finding.h"
#include "kernels/cuda/runtime.h"
#include "kernels/decoder.h"

namespace unquant::cuda {

/// Where the chunks of a run on a GPU were decoded.
struct ChunkCounts {
  u64 on_gpu = 0;
  u64 redone = 0;       ///< By the CPU, since the GPU met a value that is not finite, or failed.
  u64 left_to_cpu = 0;  ///< Too small to be worth the trip, or of a format with no GPU kernel.
};

/// A GPU that has matched the CPU on a sample through every kernel. The workers share it.
class Gpu {
 public:
  /// Throws `Failure` if the self-test fails. Later failures move the work to the CPU if
  /// `may_fall_back`, and otherwise throw `Error`.
  Gpu(std::unique_ptr<Runtime> runtime, bool may_fall_back, Findings& findings);

  /// Chunks of fewer than `least_values` stay on the CPU.
  std::unique_ptr<Decoder> make_decoder(u64 least_values = 0);

  /// Of the decoders that have ended.
  ChunkCounts chunks() const;
  void add_chunks(const ChunkCounts& counts);

  const std::string& name() const { return name_; }
  Runtime& runtime() const { return *runtime_; }
  bool given_up() const { return given_up_; }

  /// Each of these is reported once.
  void report_failure(const Failure& failure);
  void report_unpinned(const Failure& failure);

 private:
  std::unique_ptr<Runtime> runtime_;
  std::string name_;
  bool may_fall_back_;
  Findings& findings_;
  std::atomic<bool> given_up_{false};
  std::atomic<bool> unpinned_{false};
  mutable std::mutex mutex_;
  ChunkCounts chunks_;
};

}  // namespace unquant::cuda
