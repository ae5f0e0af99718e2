#include "unit/kernels/owned_slice.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/reference.h"

namespace unquant::test {
namespace {

template <class T>
std::vector<T> copy_of(const T* array, u64 count) {
  return array ? std::vector<T>(array, array + count) : std::vector<T>();
}

}  // namespace

OwnedSlice OwnedSlice::sample(const SampleKind& kind, u64 rows, u64 columns, u64 seed) {
  Arena arena;
  arena.reset(sample_bytes(kind, rows, columns));
  const Slice slice = make_sample(kind, rows, columns, seed, arena);
  const u64 cells = ceil_div(rows, slice.block_rows) * slice.grid_pitch;
  const u64 code_rows = slice.row_addresses ? ceil_div(rows * slice.coding.bits, 32) : rows;
  return {.layout = slice,
          .rows = rows,
          .columns = columns,
          .codes = copy_of(slice.codes, code_rows * slice.pitch + code_padding),
          .table = copy_of(slice.table, 16),
          .row_addresses = copy_of(slice.row_addresses, rows),
          .scales = copy_of(slice.scales, cells),
          .zeros = copy_of(slice.zeros, cells),
          .biases = copy_of(slice.biases, cells),
          .column_groups = copy_of(slice.column_groups, columns),
          .column_factors = copy_of(slice.column_factors, columns),
          .row_divisors = copy_of(slice.row_divisors, rows)};
}

const SampleKind& kind_named(std::string_view name) {
  for (const SampleKind& kind : sample_kinds()) {
    if (kind.name == name) return kind;
  }
  throw std::invalid_argument("no sample kind is named " + std::string(name));
}

Expected reference_result(const Slice& slice, const Rect& rect, const Output& output) {
  std::vector<u8> bytes(output_bytes(rect, output.dtype));
  const Anomalies anomalies = decode_reference(slice, rect, output, bytes.data());
  return {std::move(bytes), anomalies};
}

i64 first_difference(std::span<const u8> got, std::span<const u8> expected) {
  const auto [left, right] = std::ranges::mismatch(got, expected);
  return left == got.end() && right == expected.end() ? -1 : left - got.begin();
}

}  // namespace unquant::test
