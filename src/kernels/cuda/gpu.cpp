#include "kernels/cuda/gpu.h"

#include <algorithm>
#include <vector>

#include "kernels/cuda/resources.h"
#include "kernels/reference.h"
#include "kernels/samples.h"

namespace unquant::cuda {
namespace {

/// The decoder would hide a kernel that wrongly cries NaN by redoing its work, so this does not use
/// it.
void run_self_test(Runtime& runtime) {
  constexpr Rect rect{0, 0, 16, 136};
  constexpr u64 flag_offset = rect.size() * sizeof(float);
  Arena arena;
  std::vector<u8> expected(flag_offset + sizeof(u32));
  std::vector<u8> got(expected.size());
  DeviceMemory input(runtime);
  DeviceMemory output(runtime);
  const OwnedStream stream(runtime);

  for (const SampleKind& kind : sample_kinds()) {
    arena.reset(sample_bytes(kind, rect.rows, rect.columns));
    const Slice slice = make_sample(kind, rect.rows, rect.columns, 1, arena);
    runtime.upload(input.reserve(arena.capacity()), arena.data(), arena.used(), stream.get());
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      u8* out = output.reserve(got.size());
      runtime.clear(out, got.size(), stream.get());
      runtime.launch({moved_to(slice, arena, input.data()), rect, dtype, out,
                      reinterpret_cast<u32*>(out + flag_offset)},
                     stream.get());
      runtime.download(got.data(), out, got.size(), stream.get());
      std::ranges::fill(expected, 0);
      decode_reference(slice, rect, {dtype}, expected.data());
      runtime.wait(stream.get());
      if (got != expected) {
        throw Failure(fmt::format("the self-test failed: {} to {} differs from the CPU's result",
                                  kind.name, dtype_name(dtype)));
      }
    }
  }
}

}  // namespace

Gpu::Gpu(std::unique_ptr<Runtime> runtime, bool may_fall_back, Findings& findings)
    : runtime_(std::move(runtime)),
      name_(runtime_->name()),
      may_fall_back_(may_fall_back),
      findings_(findings) {
  run_self_test(*runtime_);
}

ChunkCounts Gpu::chunks() const {
  const std::lock_guard lock(mutex_);
  return chunks_;
}

void Gpu::add_chunks(const ChunkCounts& counts) {
  const std::lock_guard lock(mutex_);
  chunks_.on_gpu += counts.on_gpu;
  chunks_.redone += counts.redone;
  chunks_.left_to_cpu += counts.left_to_cpu;
}

void Gpu::report_failure(const Failure& failure) {
  if (!may_fall_back_) {
    fail(Code::device_failed, {}, "the GPU failed: {}; use --device cpu", failure.what());
  }
  if (given_up_.exchange(true)) return;
  findings_.add(Code::device_fallback, {}, "carrying on with the CPU, as the GPU failed: {}",
                failure.what());
}

void Gpu::report_unpinned(const Failure& failure) {
  if (unpinned_.exchange(true)) return;
  findings_.add(Code::pageable_memory, {}, "{}; GPU transfers will be slower (is 'ulimit -l' low?)",
                failure.what());
}

}  // namespace unquant::cuda
