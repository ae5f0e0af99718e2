#include <cuda_runtime.h>

#include "kernels/cuda/kernels.cuh"
#include "kernels/cuda/runtime.h"

namespace unquant::cuda {
namespace {

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it.
  throw Failure(std::string("cannot ") + action + ": " + cudaGetErrorString(result));
}

/// For releases, which fail only after an earlier failure that has been reported.
void forgive(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
}

class Device final : public Runtime {
 public:
  explicit Device(int index) : index_(index) {
    select();
    // Spinning while it waits would take a worker's core from the writes.
    check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "configure the GPU");
    check(cudaFree(nullptr), "start the GPU");
  }

  std::string name() override { return device_name(index_); }

  void* allocate(u64 bytes) override {
    select();
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocate GPU memory");
    return memory;
  }

  void release(void* memory) noexcept override {
    forgive(cudaSetDevice(index_));
    forgive(cudaFree(memory));
  }

  void pin(void* memory, u64 bytes) override {
    select();
    check(cudaHostRegister(memory, bytes, cudaHostRegisterDefault), "pin memory");
  }

  void unpin(void* memory) noexcept override {
    forgive(cudaSetDevice(index_));
    forgive(cudaHostUnregister(memory));
  }

  Stream create_stream() override {
    select();
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return stream;
  }

  void destroy_stream(Stream stream) noexcept override {
    forgive(cudaSetDevice(index_));
    forgive(cudaStreamDestroy(static_cast<cudaStream_t>(stream)));
  }

  void upload(void* device, const void* host, u64 bytes, Stream stream) override {
    check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, use(stream)), "upload");
  }

  void download(void* host, const void* device, u64 bytes, Stream stream) override {
    check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, use(stream)), "download");
  }

  void clear(void* device, u64 bytes, Stream stream) override {
    check(cudaMemsetAsync(device, 0, bytes, use(stream)), "clear GPU memory");
  }

  void launch(const Launch& launch, Stream stream) override {
    const Dispatch chosen = dispatch(launch);
    chosen.kernel<<<chosen.blocks, block_threads, 0, use(stream)>>>(launch, chosen.tiling);
    check(cudaGetLastError(), "launch a kernel");
  }

  void wait(Stream stream) override {
    check(cudaStreamSynchronize(use(stream)), "finish the GPU's work");
  }

 private:
  /// The current device is a property of each thread.
  void select() const { check(cudaSetDevice(index_), "select the GPU"); }

  cudaStream_t use(Stream stream) const {
    select();
    return static_cast<cudaStream_t>(stream);
  }

  int index_;
};

void require_device(int index) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "query the NVIDIA driver");
  if (driver == 0) throw Failure("no NVIDIA driver is installed");

  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    throw Failure("the NVIDIA driver is too old: it supports CUDA " + version_text(driver) +
                  ", and this build needs " + toolkit_version());
  }
  if (result != cudaErrorNoDevice) check(result, "count the GPUs");
  if (index >= count) {
    throw Failure("no such device: the driver shows " + std::to_string(count) + " GPU(s)");
  }
}

}  // namespace

std::unique_ptr<Runtime> open_runtime(int index) {
  require_device(index);
  return std::make_unique<Device>(index);
}

std::string device_name(int index) {
  require_device(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  return properties.name;
}

std::string toolkit_version() { return version_text(CUDART_VERSION); }

}  // namespace unquant::cuda
