#include "base/threads.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/finding.h"

namespace unquant {
namespace {

std::atomic<int> received{0};
std::atomic<bool> released{false};
thread_local const std::atomic<bool>* cancelled = nullptr;

void note_signal(int signal) {
  const bool insists = received.exchange(signal) == SIGINT && signal == SIGINT;
  if (insists || released) _exit(128 + signal);
}

}  // namespace

void catch_stop_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

void release_stop_signals() { released = true; }

int stop_signal() { return received.load(std::memory_order_relaxed); }

CancelScope::CancelScope(const std::atomic<bool>& flag) : outer_(std::exchange(cancelled, &flag)) {}

CancelScope::~CancelScope() { cancelled = outer_; }

void check_interrupt() {
  if (const int signal = stop_signal()) fail(Code::interrupted, {}, "stopped by signal {}", signal);
  if (cancelled && cancelled->load(std::memory_order_relaxed)) throw Cancelled{};
}

void for_each_in_parallel(u64 count, u64 threads, const std::function<void(u64)>& task) {
  std::atomic<u64> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  const auto work = [&] {
    const CancelScope scope(failed);
    try {
      for (u64 i = next++; i < count && !failed; i = next++) task(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };

  std::vector<std::jthread> helpers;
  for (u64 i = 1; i < std::min(threads, count); ++i) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // The threads that there are do all the work.
    }
  }
  work();
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace unquant
