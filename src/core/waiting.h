#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "core/interrupt.h"

namespace unquant {

/// Waits until `is_ready()`, or until `check_interrupt` throws. A signal handler cannot notify a
/// condition variable, so the wait is cut into short ones.
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const auto& is_ready) {
  while (!changed.wait_for(lock, std::chrono::milliseconds(50), is_ready)) check_interrupt();
}

}  // namespace unquant
