// What is to be read, and in what portions.
#pragma once

#include "recipe/byte_ranges.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// A tensor, and the form in which it is wanted.
struct View {
  const OutputTensor* tensor = nullptr;
  Output output;
  bool verbatim = false;  ///< The stored bytes, untouched. Then `output.dtype` is the stored type.

  u64 bytes() const { return tensor->units() * dtype_width(output.dtype); }
};

/// Tensors that belong together, such as those of one output file.
using ViewList = std::vector<View>;

/// The range of a view that one worker takes at a time.
struct Task {
  View view;
  u64 begin = 0;  ///< In the tensor's units.
  u64 end = 0;
  size_t list = 0;  ///< For the caller: which view of which list this is.
  size_t item = 0;
};

/// The output of one kernel call, small enough to be used while it is still in cache.
struct Chunk {
  Task task;  ///< With the range of this chunk.
  std::span<const u8> bytes;
  Anomalies anomalies;
};

/// How one reader divides its memory.
struct ReadLimits {
  u64 slice_bytes = 0;        ///< For codes and their F32 parameters.
  u64 parameter_bytes = 0;    ///< For stored parameters that are kept from slice to slice.
  u64 chunk_bytes = 0;        ///< For output, at most.
  u64 ideal_chunk_bytes = 0;  ///< For output, as suits the processor.
  u64 task_units = 0;         ///< For tensors whose rows are read in order.
  u64 chunk_rows = 0;         ///< If not 0, overrides all of these.
  bool drop_cache = false;    ///< Evicts what has been read from the page cache.

  /// Where a task that starts at `begin` should end.
  u64 task_end(const View& view, u64 begin) const;

  /// The first slice of `range`, in the units of one of the view's recipes.
  Region slice_region(const View& view, const Recipe& recipe, Interval range) const;

  u64 chunk_units(const View& view, const Recipe& recipe) const;
};

}  // namespace unquant
