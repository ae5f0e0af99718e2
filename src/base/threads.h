// A loop whose turns mostly wait, and so are taken at the same time.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/integers.h"

namespace unquant {

// Stopping on request. Long loops poll; nothing is torn down from inside a signal handler.

/// Makes SIGINT, SIGTERM and SIGHUP ask for a stop. A second SIGINT ends the process at once.
void catch_stop_signals();

/// From now on they end the process at once.
void release_stop_signals();

/// The signal that asked for a stop, or 0.
int stop_signal();

/// Ends a thread quietly, because its work is no longer wanted.
struct Cancelled {};

/// While it exists, this thread is cancelled as soon as `flag` is set.
class CancelScope {
 public:
  explicit CancelScope(const std::atomic<bool>& flag);
  CancelScope(const CancelScope&) = delete;
  CancelScope& operator=(const CancelScope&) = delete;
  ~CancelScope();

 private:
  const std::atomic<bool>* outer_;
};

/// Throws `Error` if a stop was asked for, and `Cancelled` if this thread is.
void check_interrupt();

/// Waits until `is_ready()`, or until `check_interrupt` throws. A signal handler cannot notify a
/// condition variable, so the wait is cut into short ones.
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const auto& is_ready) {
  while (!changed.wait_for(lock, std::chrono::milliseconds(50), is_ready)) check_interrupt();
}

/// Enough small reads at once to hide the round trips to far storage.
inline constexpr u64 far_readers = 16;

/// Calls `task(i)` for each i below `count`, on up to `threads` threads, of which the caller's is
/// one. The first task to throw cancels the others, and its exception is the one that comes out.
void for_each_in_parallel(u64 count, u64 threads, const std::function<void(u64)>& task);

}  // namespace unquant
