// Turning counts of odd values into findings.
#pragma once

#include <map>
#include <mutex>

#include "storage/batch.h"
#include "tensor/byte_ranges.h"
#include "tensor/output_tensor.h"

namespace unquant {

// What is to be read, and in what portions.

/// A tensor, and the form in which it is wanted.
struct View {
  const OutputTensor* tensor = nullptr;
  Output output;
  bool verbatim = false;  ///< The stored bytes, untouched. Then `output.dtype` is the stored type.

  u64 bytes() const { return tensor->units() * dtype_width(output.dtype); }

  /// Whether its values go through a `Merger`.
  bool merges() const { return !verbatim && tensor->adapted(); }

  /// The form in which the segments are read: for a merge, as stored if possible, and else in F32.
  View unmerged() const;
};

/// Tensors that belong together, such as those of one output file.
using ViewList = std::vector<View>;

/// A place in a list. The end of one view is always given as the start of the next.
struct Position {
  size_t item = 0;
  u64 unit = 0;

  auto operator<=>(const Position&) const = default;
};

inline Position position_in(const ViewList& list, size_t item, u64 unit) {
  return unit < list[item].tensor->units() ? Position{item, unit} : Position{item + 1, 0};
}

/// A range of a view, for one worker.
struct Task {
  View view;
  u64 begin = 0;  ///< In the tensor's units.
  u64 end = 0;
  size_t list = 0;  ///< For the caller: which view of which list this is.
  size_t item = 0;
  const Batch* batch = nullptr;  ///< Its stored bytes. Without them, it reads its files.
};

/// The output of one kernel call, small enough to be used while it is still in cache.
struct Chunk {
  Task task;  ///< With the range of this chunk.
  std::span<const u8> bytes;
  Anomalies anomalies;
};

/// How one reader divides its memory.
struct ReadLimits {
  u64 slice_bytes = 0;        ///< For F32 parameters, and for codes that must be copied.
  u64 chunk_bytes = 0;        ///< For output, at most.
  u64 ideal_chunk_bytes = 0;  ///< For output, as suits the processor.
  u64 chunk_rows = 0;         ///< If not 0, overrides all of these.

  /// A good place to cut a view, at most about `units` after `begin`, and within one matrix.
  u64 cut(const View& view, u64 begin, u64 units) const;

  /// The first slice of `range`, in the units of one of the view's recipes.
  Region slice_region(const View& view, const Recipe& recipe, Interval range, Codes codes) const;

  u64 chunk_units(const View& view, const Recipe& recipe) const;
};

Finding zero_scale_finding(const OutputTensor& tensor);
Finding overflow_finding(const OutputTensor& tensor, DType dtype);
Finding non_finite_finding(const OutputTensor& tensor, const Anomalies& seen);

/// Gemma 4 stores these, and they are infinite where nothing is clipped.
bool is_clipping_bound(const OutputTensor& tensor);

/// The NaNs and infinities among bytes that were copied verbatim, which no kernel has seen.
Anomalies find_stored_anomalies(const View& view, std::span<const u8> bytes);

/// Sums the anomalies of chunks by tensor. Any thread may add.
class AnomalyLog {
 public:
  struct Entry {
    View view;
    Anomalies seen;
  };

  void add(const Chunk& chunk);

  /// In the order of the lists and their items.
  std::vector<Entry> entries() const;

 private:
  std::mutex mutex_;
  std::map<std::pair<size_t, size_t>, Entry> entries_;
};

}  // namespace unquant
