// Times the kernels beside a device-to-device copy: on the chunks that a conversion launches, and
// on one launch of 256 MiB, which shows what a kernel does when starting it costs nothing.
//
// Prints a line for each measurement: "chunk" or "large", what ran, the output type, bytes read and
// written, seconds.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <string>

#include "kernels/cuda/resources.h"
#include "kernels/samples.h"

namespace unquant::cuda {
namespace {

void check(cudaError_t result) {
  if (result != cudaSuccess) throw Failure(cudaGetErrorString(result));
}

/// A moment on the GPU's own clock.
class Timestamp {
 public:
  Timestamp() { check(cudaEventCreate(&event_)); }
  Timestamp(const Timestamp&) = delete;
  Timestamp& operator=(const Timestamp&) = delete;
  ~Timestamp() { cudaEventDestroy(event_); }

  void take(Stream stream) { check(cudaEventRecord(event_, static_cast<cudaStream_t>(stream))); }

  double seconds_since(const Timestamp& start) const {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_));
    return milliseconds / 1e3;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

/// Queued work that can be run again, without the host's cost for each launch.
class Recording {
 public:
  template <class Work>
  Recording(Stream stream, const Work& enqueue) : stream_(static_cast<cudaStream_t>(stream)) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    enqueue();
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&work_, graph, 0));
    cudaGraphDestroy(graph);
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { cudaGraphExecDestroy(work_); }

  void play() const { check(cudaGraphLaunch(work_, stream_)); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t work_ = nullptr;
};

/// Launches take turns over this much output, so that none finds its data in the GPU's cache.
constexpr u64 swept_bytes = 256 * MiB;
constexpr u64 row_values = 8192;

class Bench {
 public:
  Bench(std::string_view name, u64 launch_bytes)
      : name_(name), launch_bytes_(launch_bytes), launches_(swept_bytes / launch_bytes) {
    output_.reserve(swept_bytes);
    flag_.reserve(sizeof(u32));
  }

  void time_copy() {
    runtime_->clear(input_.reserve(swept_bytes), swept_bytes, stream_.get());
    report("copy", "-", 2 * launch_bytes_, [&](u64 turn) {
      const u64 offset = turn * launch_bytes_;
      check(cudaMemcpyAsync(output_.data() + offset, input_.data() + offset, launch_bytes_,
                            cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream_.get())));
    });
  }

  /// A chunk is some whole rows of the output, so of a transposed weight it is a strip of columns.
  void time_kernel(const SampleKind& kind, DType dtype) {
    const Rect dense{0, 0, launch_bytes_ / dtype_width(dtype) / row_values, row_values};
    const Rect rect = kind.transposed ? dense.transposed() : dense;
    arena_.reset(sample_bytes(kind, rect.rows, rect.columns));
    const Slice slice = make_sample(kind, rect.rows, rect.columns, 1, arena_);
    const u64 stride = round_up(arena_.used(), 256);
    u8* copies = input_.reserve(launches_ * stride);
    for (u64 turn = 0; turn < launches_; ++turn)
      runtime_->upload(copies + turn * stride, arena_.data(), arena_.used(), stream_.get());
    report(kind.name, dtype_name(dtype), arena_.used() + launch_bytes_, [&](u64 turn) {
      runtime_->launch(
          {moved_to(slice, arena_, copies + turn * stride), rect, dtype,
           output_.data() + turn * launch_bytes_, reinterpret_cast<u32*>(flag_.data())},
          stream_.get());
    });
  }

 private:
  /// The median of a few batches, each long enough to hide the cost of starting and waiting.
  template <class Work>
  void report(std::string_view what, std::string_view output, u64 bytes, const Work& enqueue) {
    constexpr u64 sweeps = 10;
    enqueue(0);  // Loads the kernel.
    runtime_->wait(stream_.get());
    const Recording batch(stream_.get(), [&] {
      for (u64 i = 0; i < sweeps * launches_; ++i) enqueue(i % launches_);
    });
    std::array<double, 5> seconds{};
    for (double& each : seconds) {
      start_.take(stream_.get());
      batch.play();
      stop_.take(stream_.get());
      runtime_->wait(stream_.get());
      each = stop_.seconds_since(start_) / static_cast<double>(sweeps * launches_);
    }
    std::sort(seconds.begin(), seconds.end());
    std::printf("%s %s %s %zu %.9f\n", name_.c_str(), std::string(what).c_str(),
                std::string(output).c_str(), bytes, seconds[2]);
  }

  std::string name_;
  u64 launch_bytes_;
  u64 launches_;
  Arena arena_;
  std::unique_ptr<Runtime> runtime_ = open_runtime(0);
  DeviceMemory input_{*runtime_};
  DeviceMemory output_{*runtime_};
  DeviceMemory flag_{*runtime_};
  OwnedStream stream_{*runtime_};
  Timestamp start_;
  Timestamp stop_;
};

void measure(Bench&& bench, std::initializer_list<DType> dtypes) {
  bench.time_copy();
  for (const SampleKind& kind : sample_kinds()) {
    for (const DType dtype : dtypes) bench.time_kernel(kind, dtype);
  }
}

}  // namespace
}  // namespace unquant::cuda

int main() try {
  using namespace unquant;
  cuda::measure({"chunk", cuda::ideal_chunk_bytes}, {DType::BF16, DType::F16, DType::F32});
  cuda::measure({"large", cuda::swept_bytes}, {DType::BF16});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel-bench: %s\n", error.what());
  return 1;
}
