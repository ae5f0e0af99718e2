#pragma once

#include <atomic>

#include "kernels/decoder.h"

namespace unquant::test {

struct Workload {
  u64 seed = 1;
  u64 slices = 8;
  u64 most_rows = 48;

  /// Drives `decoder` as a worker does, keeping it full, with slices of many kinds and sizes, some
  /// in several chunks and some not finite. Returns how many results differ from the reference's.
  /// Any thread may call it. Adds the results that are not all finite to `not_finite`.
  u64 wrong_results(Decoder& decoder, std::atomic<u64>* not_finite = nullptr) const;
};

}  // namespace unquant::test
