#include "base/threads.h"

#include "base/finding.h"
#include "support/catch.h"

namespace unquant {

TEST_CASE("a stop reaches the threads that a scope starts, and no later work") {
  std::stop_source source;
  const auto work_until_stopped = [&](u64 /*i*/) {
    for_each_in_parallel(2, 2, [&](u64 inner) {
      if (inner == 1) source.request_stop();
      while (true) check_interrupt();
    });
  };
  {
    const InterruptScope scope(source.get_token());
    CHECK_THROWS_AS(for_each_in_parallel(2, 2, work_until_stopped), Error);
  }
  CHECK_NOTHROW(check_interrupt());
}

TEST_CASE("the first failure cancels the other threads, and is the one that comes out") {
  const auto task = [](u64 i) {
    if (i == 2) throw std::runtime_error("the cause");
    while (true) check_interrupt();
  };
  CHECK_THROWS_WITH(for_each_in_parallel(3, 3, task), "the cause");
}

}  // namespace unquant
