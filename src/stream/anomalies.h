// Turning counts of odd values into findings.
#pragma once

#include <map>
#include <mutex>

#include "stream/view.h"

namespace unquant {

Finding zero_scale_finding(const OutputTensor& tensor);
Finding overflow_finding(const OutputTensor& tensor, DType dtype);
Finding non_finite_finding(const OutputTensor& tensor, const Anomalies& seen);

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
