#include "commands/adapters.h"

#include <algorithm>

#include "base/hash.h"
#include "base/threads.h"
#include "engine/engine.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "kernels/floats.h"

namespace unquant {
namespace {

/// Loaders apply an adapter that they find in a model's folder, which would add it a second time.
void refuse_adapter_as_destination(const Path& adapter, const Path& destination) {
  const auto given = find_file(adapter);
  const auto folder = given && !given->is_folder() ? find_file(folder_of(adapter)) : given;
  const auto target = find_file(destination);
  if (!folder || !target || !folder->same_inode(*target)) return;
  fail(Code::dest_is_source, {destination.string()},
       "DEST is the folder of the adapter, which loaders would then apply twice; choose another");
}

void scan_adapter(Adapter& adapter, Resources resources, Findings& findings) {
  std::deque<OutputTensor> tensors;
  ViewList views;
  for (const StoredTensor* stored : adapter.used) {
    if (!is_dense_float(stored->dtype)) continue;
    // F64 is cast, which finds the values that F32 cannot hold.
    const bool is_cast = stored->dtype == DType::F64;
    views.push_back(
        {&tensors.emplace_back(*stored), {is_cast ? DType::F32 : stored->dtype}, !is_cast});
  }
  if (views.empty()) return;
  resources.device = Resources::Device::cpu;
  resources.chunk_rows = 0;
  resources.threads = 1;  // So that the values come in order.
  Engine engine(resources, Workload({&views, 1}), findings);
  adapter.weights.file->expect_whole(resources.max_memory > 0 ? 0 : 16 * MiB);
  AnomalyLog log;
  Hash hash;
  hash.add(adapter.checksum);
  engine.stream({&views, 1}, [&](Chunk chunk) {
    const View& view = chunk.task.view;
    if (view.verbatim) chunk.anomalies += count_non_finite(view.output.dtype, chunk.bytes);
    log.add(chunk);
    hash.add_bytes(chunk.bytes);
  });
  adapter.checksum = hash.value();
  adapter.weights.file->check_hash();
  for (const auto& [view, seen] : log.entries()) {
    Finding finding =
        non_finite_finding(*view.tensor, {seen.nans, seen.infinities + seen.overflows});
    finding.code = Code::bad_adapter;
    findings.add(std::move(finding));
  }
}

/// A tensor's values in order, for one thread.
class ValueStream {
 public:
  ValueStream(const OutputTensor& tensor, const Resources& resources)
      : views_{{&tensor, {DType::F32}}},
        budget_(divide_memory(resources, 1, Workload({&views_, 1}), false)),
        queue_({&views_, 1}, {}, budget_),
        reader_(make_cpu_decoder, budget_.read) {}

  /// Those that have not been skipped yet, or some of them. Empty at the end.
  std::span<const float> peek() {
    if (!ready_.empty()) return ready_;
    check_interrupt();
    if (const auto chunk =
            reader_.next([&](bool may_wait) { return queue_.next(claim_, may_wait); }))
      ready_ = {reinterpret_cast<const float*>(chunk->bytes.data()),
                chunk->bytes.size() / sizeof(float)};
    return ready_;
  }
  void skip(size_t count) { ready_ = ready_.subspan(count); }

 private:
  ViewList views_;
  Budget budget_;
  TaskQueue queue_;
  TaskQueue::Claim claim_;
  RowReader reader_;
  std::span<const float> ready_;
};

}  // namespace

std::vector<Adapter> open_adapters(const ConvertOptions& options, Checkpoint& base,
                                   Findings& findings) {
  std::vector<Adapter> adapters;
  for (const Path& path : options.adapters) {
    refuse_adapter_as_destination(path, options.destination);
    if (auto adapter = open_adapter(path, base, findings)) adapters.push_back(std::move(*adapter));
  }
  for (Adapter& adapter : adapters) {
    if (!findings.failed()) scan_adapter(adapter, options.resources, findings);
  }
  return adapters;
}

bool have_same_values(const OutputTensor& a, const OutputTensor& b, const Resources& resources) {
  Resources half = resources;
  half.max_memory = ceil_div(resources.max_memory, 2);
  ValueStream first(a, half);
  ValueStream second(b, half);
  while (true) {
    const std::span<const float> x = first.peek();
    const std::span<const float> y = second.peek();
    const size_t count = std::min(x.size(), y.size());
    if (count == 0) return true;
    if (!std::ranges::equal(x.first(count), y.first(count))) return false;
    first.skip(count);
    second.skip(count);
  }
}

}  // namespace unquant
