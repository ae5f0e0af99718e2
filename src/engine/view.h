// What a run asks the engine for, and what it gets back.
#pragma once

#include <map>
#include <mutex>

#include "base/tuning.h"
#include "kernels/encode/kernels.h"
#include "storage/batch.h"
#include "tensor/byte_ranges.h"
#include "tensor/encoding.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// A tensor, and the form in which it is wanted.
struct View {
  const OutputTensor* tensor = nullptr;
  Output output;
  bool verbatim = false;  ///< The stored bytes, untouched. Then `output.dtype` is the stored type.
  /// If set, the tensor is the codes or the scales of this weight, and gets new bytes.
  const Encoding* encoding = nullptr;

  u64 bytes() const { return tensor->units() * dtype_width(output.dtype); }

  /// Whether its values go through a `Merger`.
  bool merges() const { return !verbatim && tensor->adapted(); }

  /// The form in which the segments are read: for a merge, as stored if possible, and else in F32.
  View unmerged() const;
};

/// The tensor's values as `dtype`, which are its stored bytes where that is possible.
inline View view_as(const OutputTensor& tensor, DType dtype) {
  return {&tensor, {dtype}, tensor.can_be_copied_as(dtype)};
}

/// Tensors that belong together, such as those of one output file.
using ViewList = std::vector<View>;

/// Calls `visit(name, value)` for everything that decides a view's bytes, as for a recipe.
void for_each_field(const View& view, const auto& visit) {
  for_each_field(*view.tensor, visit);
  if (view.encoding) for_each_field(*view.encoding, visit);
}

/// A range of a view.
struct ViewRange {
  View view;
  u64 begin = 0;  ///< In the tensor's units.
  u64 end = 0;
  size_t list = 0;  ///< For the caller: which view of which list this is.
  size_t item = 0;
  const Batch* batch = nullptr;  ///< Its stored bytes. What that lacks is read from the files.
};

/// Some bytes of a view, few enough to be used while they are still in cache.
struct Chunk : ViewRange {
  std::span<const u8> bytes{};
  Anomalies anomalies{};
  const encode::Tally* tally = nullptr;  ///< Of new codes: what encoding did.
};

/// How one worker divides its memory. The defaults suit a reader that is on its own.
struct ReadLimits {
  u64 slice_bytes = 4 * MiB;  ///< For F32 parameters, and for codes that must be copied.
  u64 chunk_bytes = 4 * MiB;  ///< For output, at most.
  u64 ideal_chunk_bytes = cpu_chunk_bytes;  ///< For output, as suits the processor.
  u64 chunk_rows = 0;                       ///< If not 0, overrides those three.
  u64 batch_bytes = 64 * MiB;               ///< For the stored bytes that it reads by itself.
  u64 encoder_bytes = most_encoder_bytes;

  /// A good place to cut a view, within one matrix, after at most about `units` of each segment.
  u64 cut(const View& view, u64 begin, u64 units) const;

  /// The first slice of `range`, in the units of one of the view's recipes.
  Region slice_region(const View& view, const Recipe& recipe, Interval range, Codes codes) const;

  u64 chunk_units(const View& view, const Recipe& recipe) const;
};

// Turning counts of odd values into findings.

Finding zero_scale_finding(const OutputTensor& tensor);
Finding overflow_finding(const OutputTensor& tensor, DType dtype);
Finding non_finite_finding(const OutputTensor& tensor, const Anomalies& seen);

/// Throws `Error` if the values that `quantize` has read of a view cannot be used.
void check_dense_values(const View& view, const Anomalies& seen, const Policy& policy);

/// No code and no dense tensor of a reference may come to hold NaN or infinity, whatever is
/// allowed.
[[noreturn]] void fail_not_finite(const OutputTensor& dense);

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
