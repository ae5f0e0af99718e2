// Stopping on request. Long loops poll; nothing is torn down from inside a signal handler.
#pragma once

#include <atomic>

namespace unquant {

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

}  // namespace unquant
