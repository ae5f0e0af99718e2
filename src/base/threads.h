// Starting threads, and stopping their work on request.
//
// Long loops call `check_interrupt`, which throws, so that everything is torn down in the ordinary
// way. The library installs no signal handler: whoever calls it passes a `std::stop_token`.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "base/tuning.h"

namespace unquant {

/// While it exists, a stop of `token` interrupts this thread and every thread that it starts. The
/// token is only polled, never given a callback, so a signal handler may request the stop.
class InterruptScope {
 public:
  explicit InterruptScope(std::stop_token token);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  std::stop_token outer_;
};

/// Ends a thread of a `ThreadGroup` quietly, because its work is no longer wanted.
struct Cancelled {};

/// Throws the `Error` "interrupted" if the caller's scope has been stopped, and `Cancelled` if its
/// group has.
void check_interrupt();

/// Threads that work together. The first to throw cancels the others.
class ThreadGroup {
 public:
  ThreadGroup() = default;
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  /// Cancels the threads, and waits for them.
  ~ThreadGroup() { stop_.request_stop(); }

  /// Runs `work` on `count` new threads, or on as many as the limits on processes and memory allow.
  void start(u64 count, const std::function<void()>& work);

  /// Runs `work` on the caller's thread too, waits for all, and throws the first failure.
  void join(const std::function<void()>& work);

  u64 started() const { return started_; }
  std::stop_token token() const { return stop_.get_token(); }

 private:
  void run(const std::function<void()>& work);

  std::stop_source stop_;
  std::exception_ptr failure_;
  u64 started_ = 0;
  std::vector<std::jthread> threads_;
};

/// Calls `task(i)` for each i below `count`, on up to `threads` threads, of which the caller's is
/// one. The first task to throw cancels the others, and its exception is the one that comes out.
void for_each_in_parallel(u64 count, u64 threads, const std::function<void(u64)>& task);

/// Waits until `is_ready()`, or until `check_interrupt` throws. A signal handler cannot notify a
/// condition variable, so the wait is cut into short ones.
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const auto& is_ready) {
  while (!changed.wait_for(lock, std::chrono::milliseconds(50), is_ready)) check_interrupt();
}

/// Lets go of the lock while it wakes all waiters. Waking one takes some microseconds, which is
/// many times as long as the work that is done under our locks.
inline void notify_unlocked(std::condition_variable& changed, std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  changed.notify_all();
  lock.lock();
}

}  // namespace unquant
