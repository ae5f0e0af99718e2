// A few values that are not finite are redone by the reference, and the rest keep their bits.
#include <limits>
#include <random>

#include "kernels/cpu/cpu_decoder.h"
#include "support/catch.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

void damage(OwnedSlice& owned, std::mt19937_64& random) {
  for (int i = 0; i < 3; ++i) {
    std::fill_n(&owned.codes[random() % (owned.codes.size() / 8 - 1) * 8], 8, 0xFF);
    if (!owned.scales.empty())
      owned.scales[random() % owned.scales.size()] = std::numeric_limits<float>::max();
  }
}

TEST_CASE("scattered NaNs and overflows give the reference's bytes and counts", "[redo]") {
  std::mt19937_64 random(1);
  u64 anomalies = 0;
  for (const SampleKind& kind : sample_kinds()) {
    for (const auto& [rows, columns] : {std::pair<u64, u64>{72, 328}, {1, 9000}}) {
      CAPTURE(kind.name, rows);
      OwnedSlice owned = OwnedSlice::sample(kind, rows, columns, random());
      damage(owned, random);
      const Rect rect{rows / 8, 8, rows - rows / 8, columns - 11};
      const Output output{output_types[random() % 3], random() % 2 == 0};
      const Expected expected = reference_result(owned.view(), rect, output);

      std::vector<u8> bytes(expected.bytes.size());
      const Anomalies seen = decode_on_cpu(owned.view(), rect, output, bytes.data());
      CHECK((bytes == expected.bytes));
      CHECK(seen.nans == expected.anomalies.nans);
      CHECK(seen.overflows == expected.anomalies.overflows);
      anomalies += seen.any() ? 1 : 0;
    }
  }
  CHECK(anomalies > sample_kinds().size());
}

TEST_CASE("rows that are decoded into place leave what lies between them alone", "[redo]") {
  std::mt19937_64 random(2);
  const auto decoder = make_cpu_decoder();
  for (const SampleKind& kind : sample_kinds()) {
    for (const bool damaged : {false, true}) {
      CAPTURE(kind.name, damaged);
      OwnedSlice owned = OwnedSlice::sample(kind, 136, 328, random());
      if (damaged) damage(owned, random);
      const Rect rect{3, 0, 133, 320};
      const Output output{output_types[random() % 3]};
      const Expected expected = reference_result(owned.view(), rect, output);

      const u64 width = dtype_width(output.dtype);
      const u64 length = owned.view().transposed ? rect.rows : rect.columns;
      const u64 pitch = length + 1 + random() % 200;
      std::vector<u8> wanted(rect.size() / length * pitch * width, 0xA5);
      std::vector<u8> bytes = wanted;
      for (u64 i = 0; i < expected.bytes.size(); ++i)
        wanted[i / (length * width) * pitch * width + i % (length * width)] = expected.bytes[i];

      const Anomalies seen = decoder->decode_into(owned.view(), rect, output, bytes.data(), pitch);
      CHECK((bytes == wanted));
      CHECK(seen.nans == expected.anomalies.nans);
      CHECK(seen.overflows == expected.anomalies.overflows);
    }
  }
}

}  // namespace
}  // namespace unquant::test
