// Turning counts of odd values into findings.
#pragma once

#include <map>
#include <mutex>

#include "stream/view.h"

namespace unquant {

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
