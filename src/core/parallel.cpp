#include "core/parallel.h"

#include <algorithm>
#include <system_error>
#include <thread>
#include <vector>

#include "core/interrupt.h"

namespace unquant {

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
