// Seeded slices of every kind that the formats produce: for the GPU's self-test, the kernel tests
// and the benchmark.
#pragma once

#include <span>
#include <string_view>

#include "kernels/decoder.h"
#include "kernels/slice.h"

namespace unquant {

struct SampleKind {
  enum Extra : u8 {
    none = 0,
    zeros = 1,
    biases = 2,
    column_groups = 4,
    factors = 8,
    shuffled = 16,
    ordered_groups = 32
  };

  std::string_view name;
  Coding coding;
  u64 block_rows = 0;  ///< 0 for a cast, which has no grids.
  u64 block_columns = 0;
  int extras = none;
  bool transposed = false;
};

std::span<const SampleKind> sample_kinds();

/// Only the CPU decodes these, and their columns must be whole groups.
std::span<const SampleKind> rotated_sample_kinds();

/// An upper bound on the arena that `make_sample` needs.
u64 sample_bytes(const SampleKind& kind, u64 rows, u64 columns);

/// Random codes and parameters whose values are finite in every output type.
Slice make_sample(const SampleKind& kind, u64 rows, u64 columns, u64 seed, Arena& arena);

}  // namespace unquant
