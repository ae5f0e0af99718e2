#include "unit/kernels/cuda/workload.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <random>

#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

bool matches(const Decoded& got, const Expected& expected) {
  return std::ranges::equal(got.bytes, expected.bytes) &&
         got.anomalies.nans == expected.anomalies.nans &&
         got.anomalies.infinities == expected.anomalies.infinities &&
         got.anomalies.overflows == expected.anomalies.overflows;
}

Slice put_in(Decoder& decoder, const OwnedSlice& slice, u64 bytes) {
  Arena& arena = decoder.next_arena(bytes);
  return slice.placed([&](std::span<const u8> array) {
    const std::span<u8> copy = arena.allocate<u8>(array.size());
    std::ranges::copy(array, copy.begin());
    return copy.data();
  });
}

}  // namespace

u64 Workload::wrong_results(Decoder& decoder, std::atomic<u64>* not_finite) const {
  std::mt19937_64 random(seed);
  std::deque<Expected> pending;
  u64 wrong = 0;
  const auto collect_down_to = [&](size_t count) {
    for (; pending.size() > count; pending.pop_front()) {
      if (!matches(decoder.collect(), pending.front())) ++wrong;
      if (not_finite && pending.front().anomalies.any()) ++*not_finite;
    }
  };

  for (u64 i = 0; i < slices; ++i) {
    const SampleKind& kind = sample_kinds()[random() % sample_kinds().size()];
    const u64 chunks = 1 + i % 3;
    const u64 chunk_rows = 8 * (1 + random() % (most_rows / 8 / chunks));
    const u64 columns = 8 * (1 + random() % 40) + (i % 5 == 4 ? 3 : 0);
    OwnedSlice owned = OwnedSlice::sample(kind, chunks * chunk_rows, columns, random());
    if (i % 4 == 1 && !owned.scales.empty()) owned.scales[0] = std::numeric_limits<float>::max();
    const Output output{output_types[random() % 3], random() % 2 == 0};

    collect_down_to(decoder.depth() - 1);
    const Slice slice = put_in(decoder, owned, sample_bytes(kind, owned.rows, columns));
    for (u64 row = 0; row < owned.rows; row += chunk_rows) {
      const Rect rect{row, 0, chunk_rows, columns};
      collect_down_to(decoder.depth() - 1);
      decoder.submit(slice, rect, output);
      pending.push_back(reference_result(owned.view(), rect, output));
    }
    if (i % 7 == 6) collect_down_to(0);
  }
  collect_down_to(0);
  return wrong;
}

}  // namespace unquant::test
