#pragma once

#include <span>
#include <vector>

#include "kernels/samples.h"

namespace unquant::test {

inline constexpr DType output_types[] = {DType::BF16, DType::F16, DType::F32};

constexpr u64 output_bytes(const Rect& rect, DType dtype) {
  return rect.size() * (dtype == DType::F32 ? 4 : 2);
}

/// A slice whose arrays a test can edit, and then copy to wherever a kernel wants them.
struct OwnedSlice {
  Slice layout{};  ///< All but the pointers.
  u64 rows = 0;
  u64 columns = 0;

  std::vector<u8> codes{};  ///< With `code_padding` behind them.
  std::vector<float> table{};
  std::vector<RowAddress> row_addresses{};
  std::vector<float> scales{};
  std::vector<float> zeros{};
  std::vector<float> biases{};
  std::vector<u32> column_groups{};
  std::vector<float> column_factors{};
  std::vector<float> row_divisors{};

  static OwnedSlice sample(const SampleKind& kind, u64 rows, u64 columns, u64 seed = 1);

  /// One row of codes with no grids.
  template <class T>
  static OwnedSlice row_of(const Coding& coding, const std::vector<T>& values) {
    const u64 bytes = values.size() * sizeof(T);
    OwnedSlice slice{{.coding = coding, .pitch = bytes}, 1, bytes * 8 / coding.bits};
    const auto* first = reinterpret_cast<const u8*>(values.data());
    slice.codes.assign(first, first + bytes);
    slice.codes.resize(slice.codes.size() + code_padding);
    return slice;
  }

  Rect whole() const { return {0, 0, rows, columns}; }

  /// The slice with each array where `place`, given its bytes, says that it has put them.
  Slice placed(const auto& place) const {
    Slice slice = layout;
    // A test that states no geometry means one row of scales, and all the words that it gave.
    if (slice.grid_pitch == 0) slice.grid_pitch = scales.size();
    if (slice.word_rows == 0 && !row_addresses.empty())
      slice.word_rows = (codes.size() - code_padding) / slice.pitch;
    const auto put = [&]<class T>(const T*& pointer, const std::vector<T>& array) {
      const std::span bytes(reinterpret_cast<const u8*>(array.data()), array.size() * sizeof(T));
      pointer = array.empty() ? nullptr : reinterpret_cast<const T*>(place(bytes));
    };
    put(slice.codes, codes);
    put(slice.table, table);
    put(slice.row_addresses, row_addresses);
    put(slice.scales, scales);
    put(slice.zeros, zeros);
    put(slice.biases, biases);
    put(slice.column_groups, column_groups);
    put(slice.column_factors, column_factors);
    put(slice.row_divisors, row_divisors);
    return slice;
  }

  Slice view() const {
    return placed([](std::span<const u8> bytes) { return bytes.data(); });
  }
};

const SampleKind& kind_named(std::string_view name);

struct Expected {
  std::vector<u8> bytes;
  Anomalies anomalies;
};

Expected reference_result(const Slice& slice, const Rect& rect, const Output& output);

/// The offset of the first byte that differs, or -1. Catch2 would print both arrays whole.
i64 first_difference(std::span<const u8> got, std::span<const u8> expected);

}  // namespace unquant::test
