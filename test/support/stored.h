#pragma once

#include <algorithm>

#include "support/memory_store.h"

namespace unquant::test {

/// Tensors in one file in memory, with a log of the reads that follow the header's.
class Stored {
 public:
  explicit Stored(const std::vector<TensorData>& tensors)
      : file_("/test.safetensors", shard_of(tensors), &reads) {
    Findings findings;
    header_ = read_header(file_, findings);
    reads.clear();
  }

  const StoredTensor& operator[](std::string_view name) const {
    return *std::ranges::find(header_.tensors, name, &StoredTensor::name);
  }

  std::vector<Stripes> reads;

 private:
  MemoryFile file_;
  Header header_;
};

/// `count` values that rise by one from `first`.
template <class T>
std::vector<T> ramp(u64 count, T first) {
  std::vector<T> values(count);
  for (T& value : values) value = first++;
  return values;
}

}  // namespace unquant::test
