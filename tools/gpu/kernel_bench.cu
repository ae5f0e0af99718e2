// Times the kernels on slices far larger than a GPU's cache, beside a device-to-device copy.
//
// Usage: kernel-bench ROWS COLUMNS
// Prints a line for each measurement: what ran, the output type, bytes read and written, seconds.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <string>

#include "decode/cuda/resources.h"
#include "decode/samples.h"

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

class Bench {
 public:
  Bench(u64 rows, u64 columns) : rect_{0, 0, rows, columns} {
    output_.reserve(rect_.size() * sizeof(float));
    flag_.reserve(sizeof(u32));
  }

  void time_copy() {
    const u64 bytes = rect_.size() * 2;
    runtime_->clear(input_.reserve(bytes), bytes, stream_.get());
    report("copy", "-", 2 * bytes, [&] {
      check(cudaMemcpyAsync(output_.data(), input_.data(), bytes, cudaMemcpyDeviceToDevice,
                            static_cast<cudaStream_t>(stream_.get())));
    });
  }

  void time_kernels(const SampleKind& kind) {
    arena_.reset(sample_bytes(kind, rect_.rows, rect_.columns));
    const Slice slice = make_sample(kind, rect_.rows, rect_.columns, 1, arena_);
    runtime_->upload(input_.reserve(arena_.used()), arena_.data(), arena_.used(), stream_.get());
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      const Launch launch{moved_to(slice, arena_, input_.data()), rect_, dtype, output_.data(),
                          reinterpret_cast<u32*>(flag_.data())};
      report(kind.name, dtype_name(dtype), arena_.used() + rect_.size() * dtype_width(dtype),
             [&] { runtime_->launch(launch, stream_.get()); });
    }
  }

 private:
  /// The median of a few batches, each long enough to hide the cost of starting and waiting.
  template <class Work>
  void report(std::string_view name, std::string_view output, u64 bytes, const Work& enqueue) {
    constexpr int batch = 30;
    enqueue();
    runtime_->wait(stream_.get());
    std::array<double, 3> seconds{};
    for (double& each : seconds) {
      start_.take(stream_.get());
      for (int i = 0; i < batch; ++i) enqueue();
      stop_.take(stream_.get());
      runtime_->wait(stream_.get());
      each = stop_.seconds_since(start_) / batch;
    }
    std::sort(seconds.begin(), seconds.end());
    std::printf("%s %s %zu %.9f\n", std::string(name).c_str(), std::string(output).c_str(), bytes,
                seconds[1]);
  }

  Rect rect_;
  Arena arena_;
  std::unique_ptr<Runtime> runtime_ = open_runtime(0);
  DeviceMemory input_{*runtime_};
  DeviceMemory output_{*runtime_};
  DeviceMemory flag_{*runtime_};
  OwnedStream stream_{*runtime_};
  Timestamp start_;
  Timestamp stop_;
};

}  // namespace
}  // namespace unquant::cuda

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: kernel-bench ROWS COLUMNS");
  unquant::cuda::Bench bench(std::stoull(argv[1]), std::stoull(argv[2]));
  bench.time_copy();
  for (const unquant::SampleKind& kind : unquant::sample_kinds()) bench.time_kernels(kind);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel-bench: %s\n", error.what());
  return 1;
}
