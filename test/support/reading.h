#pragma once

#include "decode/cpu/cpu_decoder.h"
#include "stream/row_reader.h"

namespace unquant::test {

/// Limits for about `bytes` of memory.
inline ReadLimits limits_for(u64 bytes) {
  return {.slice_bytes = bytes,
          .parameter_bytes = bytes,
          .chunk_bytes = bytes,
          .ideal_chunk_bytes = bytes,
          .task_units = bytes};
}

/// All of a view, read task by task as a worker would.
inline std::string read_whole(const View& view, const ReadLimits& limits) {
  RowReader reader(make_cpu_decoder, limits);
  u64 position = 0;
  const RowReader::TaskSource tasks = [&]() -> std::optional<Task> {
    if (position == view.tensor->units()) return std::nullopt;
    const u64 begin = std::exchange(position, limits.task_end(view, position));
    return Task{view, begin, position};
  };
  std::string bytes;
  while (const auto chunk = reader.next(tasks)) {
    if (chunk->task.begin * dtype_width(view.output.dtype) != bytes.size())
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
