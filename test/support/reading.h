#pragma once

#include "engine/reader.h"
#include "engine/task_queue.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant::test {

/// Limits for about `bytes` of memory.
inline Budget limits_for(u64 bytes) {
  return {.fetch = {.lane_bytes = {4 * bytes},
                    .batch_bytes = bytes,
                    .read_bytes = bytes,
                    .claim_units = bytes},
          .read = {.slice_bytes = bytes, .chunk_bytes = bytes, .ideal_chunk_bytes = bytes}};
}

/// All of a view, read task by task as a worker would.
inline std::string read_whole(const View& view, const Budget& limits) {
  const std::vector<ViewList> lists{{view}};
  TaskQueue queue(lists, {}, limits);
  TaskQueue::Claim claim;
  RowReader reader(make_cpu_decoder, limits.read);
  std::string bytes;
  while (const auto chunk =
             reader.next([&](bool may_wait) { return queue.next(claim, may_wait); })) {
    if (chunk->task.begin * dtype_width(view.output.dtype) != bytes.size())
      throw std::logic_error("chunks come out of order");
    bytes.append(reinterpret_cast<const char*>(chunk->bytes.data()), chunk->bytes.size());
  }
  return bytes;
}

inline std::vector<float> read_floats(const OutputTensor& tensor,
                                      const Budget& limits = limits_for(MiB)) {
  const std::string bytes =
      read_whole({&tensor, {DType::F32}, tensor.can_be_copied_as(DType::F32)}, limits);
  std::vector<float> values(bytes.size() / sizeof(float));
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

}  // namespace unquant::test
