#pragma once

#include <span>
#include <vector>

#include "decode/samples.h"

namespace unquant::test {

inline constexpr DType output_types[] = {DType::BF16, DType::F16, DType::F32};

constexpr u64 output_bytes(const Rect& rect, DType dtype) {
  return rect.size() * (dtype == DType::F32 ? 4 : 2);
}

/// A slab whose arrays a test can edit, and then copy to wherever a kernel wants them.
struct OwnedSlab {
  Slab layout{};  ///< All but the pointers.
  u64 rows = 0;
  u64 columns = 0;

  std::vector<u8> codes{};  ///< With `code_padding` behind them.
  std::vector<float> table{};
  std::vector<RowPlace> row_places{};
  std::vector<float> scales{};
  std::vector<float> zeros{};
  std::vector<float> biases{};
  std::vector<u32> column_groups{};
  std::vector<float> column_factors{};
  std::vector<float> row_divisors{};

  static OwnedSlab sample(const SampleKind& kind, u64 rows, u64 columns, u64 seed = 1);

  /// One row of codes with no grids.
  template <class T>
  static OwnedSlab row_of(const Coding& coding, const std::vector<T>& values) {
    const u64 bytes = values.size() * sizeof(T);
    OwnedSlab slab{{.coding = coding, .pitch = bytes}, 1, bytes * 8 / coding.bits};
    const auto* first = reinterpret_cast<const u8*>(values.data());
    slab.codes.assign(first, first + bytes);
    slab.codes.resize(slab.codes.size() + code_padding);
    return slab;
  }

  Rect whole() const { return {0, 0, rows, columns}; }

  /// The slab with each array where `place`, given its bytes, says that it has put them.
  Slab placed(const auto& place) const {
    Slab slab = layout;
    const auto put = [&]<class T>(const T*& pointer, const std::vector<T>& array) {
      const std::span bytes(reinterpret_cast<const u8*>(array.data()), array.size() * sizeof(T));
      pointer = array.empty() ? nullptr : reinterpret_cast<const T*>(place(bytes));
    };
    put(slab.codes, codes);
    put(slab.table, table);
    put(slab.row_places, row_places);
    put(slab.scales, scales);
    put(slab.zeros, zeros);
    put(slab.biases, biases);
    put(slab.column_groups, column_groups);
    put(slab.column_factors, column_factors);
    put(slab.row_divisors, row_divisors);
    return slab;
  }

  Slab view() const {
    return placed([](std::span<const u8> bytes) { return bytes.data(); });
  }
};

const SampleKind& kind_named(std::string_view name);

struct Expected {
  std::vector<u8> bytes;
  Anomalies anomalies;
};

Expected reference_result(const Slab& slab, const Rect& rect, const Output& output);

/// The offset of the first byte that differs, or -1. Catch2 would print both arrays whole.
i64 first_difference(std::span<const u8> got, std::span<const u8> expected);

}  // namespace unquant::test
