#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/finding.h"
#include "decode/cuda/runtime.h"
#include "decode/decoder.h"

namespace unquant::cuda {

/// A GPU that has matched the CPU on a sample through every kernel. The workers share it.
class Gpu {
 public:
  /// Throws `Failure` if the self-test fails. Later failures move the work to the CPU if
  /// `may_fall_back`, and otherwise throw `Error`.
  Gpu(std::unique_ptr<Runtime> runtime, bool may_fall_back, Findings& findings);

  std::unique_ptr<Decoder> make_decoder();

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
};

}  // namespace unquant::cuda
