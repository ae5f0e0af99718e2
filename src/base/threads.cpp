#include "base/threads.h"

#include <atomic>
#include <utility>

#include "base/finding.h"

namespace unquant {
namespace {

/// What can stop a thread. A new thread takes over that of the thread which starts it.
struct Stops {
  std::stop_token scope;
  std::vector<std::stop_token> groups;
};

thread_local Stops stops;

}  // namespace

InterruptScope::InterruptScope(std::stop_token token)
    : outer_(std::exchange(stops.scope, std::move(token))) {}

InterruptScope::~InterruptScope() { stops.scope = outer_; }

void check_interrupt() {
  if (stops.scope.stop_requested()) fail(Code::interrupted, {}, "stopped on request");
  for (const std::stop_token& group : stops.groups) {
    if (group.stop_requested()) throw Cancelled{};
  }
}

void ThreadGroup::start(u64 count, const std::function<void()>& work) {
  try {
    for (; count > 0; --count, ++started_) {
      threads_.emplace_back([this, work, inherited = stops] {
        stops = inherited;
        run(work);
      });
    }
  } catch (const std::system_error&) {
    // The threads that there are do all the work.
  }
}

void ThreadGroup::join(const std::function<void()>& work) {
  run(work);
  threads_.clear();
  if (failure_) std::rethrow_exception(failure_);
}

void ThreadGroup::run(const std::function<void()>& work) {
  stops.groups.push_back(token());
  try {
    work();
  } catch (...) {
    if (stop_.request_stop()) failure_ = std::current_exception();
  }
  stops.groups.pop_back();
}

void for_each_in_parallel(u64 count, u64 threads, const std::function<void(u64)>& task) {
  std::atomic<u64> next{0};
  ThreadGroup group;
  const auto work = [&, token = group.token()] {
    for (u64 i = next++; i < count && !token.stop_requested(); i = next++) task(i);
  };
  group.start(std::max<u64>(std::min(threads, count), 1) - 1, work);
  group.join(work);
}

}  // namespace unquant
