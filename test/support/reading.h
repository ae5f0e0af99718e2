#pragma once

#include "engine/reader.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant::test {

/// Limits for about `bytes` of memory.
inline ReadLimits limits_for(u64 bytes) {
  return {.slice_bytes = bytes,
          .chunk_bytes = bytes,
          .ideal_chunk_bytes = bytes,
          .batch_bytes = 4 * bytes};
}

inline std::string read_whole(const View& view, const ReadLimits& limits) {
  Reader reader(limits);
  reader.open({view, 0, view.tensor->units()});
  std::string bytes;
  while (const auto chunk = reader.next()) {
    if (chunk->begin * dtype_width(view.output.dtype) != bytes.size())
      throw std::logic_error("chunks come out of order");
    bytes.append(reinterpret_cast<const char*>(chunk->bytes.data()), chunk->bytes.size());
  }
  return bytes;
}

inline std::vector<float> read_floats(const OutputTensor& tensor,
                                      const ReadLimits& limits = limits_for(MiB)) {
  const std::string bytes =
      read_whole({&tensor, {DType::F32}, tensor.can_be_copied_as(DType::F32)}, limits);
  std::vector<float> values(bytes.size() / sizeof(float));
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

}  // namespace unquant::test
