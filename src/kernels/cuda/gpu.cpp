#include "kernels/cuda/gpu.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cassert>
#include <optional>
#include <vector>

#include "kernels/cpu/cpu_decoder.h"
#include "kernels/cuda/resources.h"
#include "kernels/reference.h"
#include "kernels/samples.h"

namespace unquant::cuda {

// Double buffering on both sides of the GPU. There are two input buffers, so that one slice is read
// while the other is decoded; and two result slots, each with its stream, so that one result is
// written to disk while the GPU makes the next.

namespace {

/// The flag that a kernel raises lies behind its output, so that one download brings both.
u64 flag_offset(u64 output_bytes) { return round_up(output_bytes, 16); }

/// More than the flag and its alignment need.
constexpr u64 flag_room = 32;

/// Pinning is slow, so buffers grow in coarse steps: by a quarter at most.
u64 with_headroom(u64 bytes) {
  return round_up(bytes, std::max<u64>(std::bit_floor(bytes) / 4, 1));
}

class CudaDecoder final : public Decoder {
 public:
  CudaDecoder(Gpu& gpu, u64 least_values)
      : gpu_(gpu),
        least_values_(least_values),
        runtime_(gpu.runtime()),
        slots_{Slot(runtime_), Slot(runtime_)},
        inputs_{InputBuffer(runtime_), InputBuffer(runtime_)} {}

  size_t depth() const override { return slots_.size(); }

  Arena& next_arena(u64 bytes) override {
    // At most one result is pending, and it may still need its slice.
    input_ = &inputs_[submitted_ != collected_ && slot(collected_).input == inputs_.data() ? 1 : 0];
    input_->uploaded = false;
    if (bytes > input_->arena.capacity()) {
      input_->pin.release();
      input_->arena.reset(with_headroom(bytes));
      pin(input_->pin, input_->arena.data(), input_->arena.capacity());
    }
    input_->arena.reset(bytes);
    return input_->arena;
  }

  void submit(const Slice& slice, const Rect& rect, const Output& output) override {
    assert(submitted_ - collected_ < depth());
    assert(!has_gpu_kernel(slice) || meets_preconditions(slice, rect));
    Slot& next = slot(submitted_);
    next.slice = slice;
    next.rect = rect;
    next.output = output;
    next.input = input_;
    next.bytes = rect.size() * dtype_width(output.dtype);
    next.on_gpu = false;
    const u64 size = flag_offset(next.bytes) + sizeof(u32);
    if (size > next.host.capacity()) {
      next.pin.release();
      next.host.reserve(with_headroom(next.bytes) + flag_room);
      pin(next.pin, next.host.data(), next.host.capacity());
    }
    next.for_gpu = !gpu_.given_up() && has_gpu_kernel(slice) && rect.size() >= least_values_;
    if (next.for_gpu) guard([&] { enqueue(next, size); });
    ++submitted_;
  }

  Decoded collect() override {
    Slot& oldest = slot(collected_++);
    if (oldest.on_gpu) guard([&] { runtime_.wait(oldest.stream->get()); });
    u8* out = oldest.host.data();
    const bool done =
        oldest.on_gpu && *reinterpret_cast<u32*>(out + flag_offset(oldest.bytes)) == 0;
    ++(done ? counts_.on_gpu : oldest.for_gpu ? counts_.redone : counts_.left_to_cpu);
    return {{out, oldest.bytes},
            done ? Anomalies{} : decode_on_cpu(oldest.slice, oldest.rect, oldest.output, out)};
  }

  ~CudaDecoder() override {
    abandon_gpu_work();
    gpu_.add_chunks(counts_);
  }

 private:
  struct InputBuffer {
    explicit InputBuffer(Runtime& runtime) : pin(runtime), device(runtime) {}
    Arena arena;
    Pin pin;
    DeviceMemory device;
    bool uploaded = false;
    Stream uploading =
        nullptr;  ///< The stream that the upload is on, until it is known to be over.
  };

  struct Slot {
    explicit Slot(Runtime& runtime) : pin(runtime), device(runtime) {}
    Buffer host;
    Pin pin;
    DeviceMemory device;
    std::optional<OwnedStream> stream;

    Slice slice;
    Rect rect;
    Output output;
    const InputBuffer* input = nullptr;
    u64 bytes = 0;
    bool for_gpu = false;
    bool on_gpu = false;  ///< Queued there, and not abandoned.
  };

  Slot& slot(u64 sequence) { return slots_[sequence % slots_.size()]; }

  void enqueue(Slot& next, u64 size) {
    if (!next.stream) next.stream.emplace(runtime_);
    Stream stream = next.stream->get();
    const Arena& arena = input_->arena;
    if (!input_->uploaded) {
      runtime_.upload(input_->device.reserve(arena.capacity()), arena.data(), arena.used(), stream);
      input_->uploaded = true;
      input_->uploading = stream;
    } else if (input_->uploading) {
      // A slice's second chunk runs on the other stream, which must not overtake the upload.
      runtime_.wait(std::exchange(input_->uploading, nullptr));
    }
    u8* out = next.device.reserve(next.host.capacity());
    auto* flag = reinterpret_cast<u32*>(out + flag_offset(next.bytes));
    runtime_.clear(out + next.bytes, size - next.bytes, stream);
    runtime_.launch({moved_to(next.slice, arena, input_->device.data()), next.rect,
                     next.output.dtype, out, flag},
                    stream);
    runtime_.download(next.host.data(), out, size, stream);
    next.on_gpu = true;
  }

  void pin(Pin& pin, void* memory, u64 bytes) {
    if (gpu_.given_up()) return;
    try {
      pin.hold(memory, bytes);
    } catch (const Failure& failure) {
      gpu_.report_unpinned(failure);
    }
  }

  void guard(const auto& calls) {
    try {
      calls();
    } catch (const Failure& failure) {
      abandon_gpu_work();
      gpu_.report_failure(failure);
    }
  }

  /// Leaves whatever is pending to the CPU, once no late download can overwrite its result.
  void abandon_gpu_work() {
    for (Slot& each : slots_) {
      if (each.stream) each.stream->abandon();
      each.on_gpu = false;
    }
  }

  Gpu& gpu_;
  u64 least_values_;
  ChunkCounts counts_;
  Runtime& runtime_;
  std::array<Slot, 2> slots_;
  std::array<InputBuffer, 2> inputs_;
  InputBuffer* input_ = nullptr;
  u64 submitted_ = 0;
  u64 collected_ = 0;
};

}  // namespace

std::unique_ptr<Decoder> Gpu::make_decoder(u64 least_values) {
  return std::make_unique<CudaDecoder>(*this, least_values);
}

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
