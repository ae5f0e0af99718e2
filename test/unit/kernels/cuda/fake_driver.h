// A double of the CUDA runtime. It defines `cuda::open_runtime`, in place of the real one.
#pragma once

#include <functional>
#include <vector>

#include "kernels/cuda/runtime.h"

namespace unquant::test {

/// The calls that can fail.
enum class Call : u8 {
  open,
  name,
  allocate,
  pin,
  create_stream,
  upload,
  download,
  clear,
  launch,
  wait
};

/// While one exists, it scripts and records the runtimes that are opened.
///
/// Those run kernels on the host, put off queued work until its stream is waited for, and fill
/// fresh memory with rubbish. They abort the program on a misuse: a leak, a bad pointer, or
/// releasing what queued work still needs.
struct FakeDriver {
  FakeDriver();
  FakeDriver(const FakeDriver&) = delete;
  FakeDriver& operator=(const FakeDriver&) = delete;
  ~FakeDriver();

  /// When queued work is done. A GPU may do any of these.
  enum class Timing : u8 {
    when_waited_for,
    at_once,
    other_streams_first,  ///< At any wait, with the stream that is waited for going last.
  };
  Timing timing = Timing::when_waited_for;

  /// Whether a call fails, given its position in `calls`. A failed wait loses its stream's work.
  std::function<bool(Call call, size_t position)> fails;

  /// Runs after each kernel, with its device memory.
  std::function<void(const cuda::Launch&)> after_kernel;

  /// Runs on each thread that is about to wait for a stream, while the others go on.
  std::function<void()> before_wait;

  std::vector<Call> calls;
  u64 count(Call call) const;

  static constexpr const char* device_name = "Fake GPU";
  static constexpr const char* failure_message = "injected failure";
};

}  // namespace unquant::test
