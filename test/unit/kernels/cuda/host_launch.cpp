// A block's threads run one after another on one stack. One that reaches the barrier calls those
// that have not started, so all arrive before any goes on. That is exact for kernels that pass one
// barrier, and needs no stack switching, which the sanitizers would have to be told about.
#include "unit/kernels/cuda/host_launch.h"

#include <cmath>
#include <stdexcept>

// What the kernels use of the CUDA language.
namespace unquant::cuda {
namespace {

struct Index {
  u32 x = 0;
};

thread_local Index blockIdx;
thread_local Index threadIdx;

void __syncthreads();

}  // namespace
}  // namespace unquant::cuda

#define __global__
#define __launch_bounds__(...)
#define __shared__ static thread_local

#include "kernels/cuda/kernels.cuh"

namespace unquant::cuda {
namespace {

struct Block {
  const Launch& launch;
  const Dispatch& chosen;
  u32 started = 0;
  u32 arrived = 0;

  void run_remaining_threads() {
    while (started < block_threads) {
      threadIdx.x = started++;
      chosen.kernel(launch, chosen.tiling);
    }
  }
};

thread_local Block* running = nullptr;

void __syncthreads() {
  if (++running->arrived > block_threads) {
    throw std::logic_error("the host runs only kernels that pass one barrier");
  }
  const Index self = threadIdx;
  running->run_remaining_threads();
  threadIdx = self;
  if (running->arrived < block_threads) throw std::logic_error("a thread skipped the barrier");
}

}  // namespace
}  // namespace unquant::cuda

namespace unquant::test {

void launch_on_host(const cuda::Launch& launch) {
  const cuda::Dispatch chosen = cuda::dispatch(launch);
  if (chosen.blocks == 0) throw std::logic_error("CUDA refuses a grid of no blocks");
  for (u32 index = 0; index < chosen.blocks; ++index) {
    cuda::Block block{launch, chosen};
    cuda::blockIdx.x = index;
    cuda::running = &block;
    block.run_remaining_threads();
    cuda::running = nullptr;
  }
}

const void* kernel_of(const cuda::Launch& launch) {
  return reinterpret_cast<const void*>(cuda::dispatch(launch).kernel);
}

bool has_fast_kernel(const cuda::Launch& launch) {
  return with_output_type(launch.dtype, [&]<class Out>(Out) {
    const cuda::Kernel general = cuda::decode_any<Out>;
    return cuda::dispatch(launch).kernel != general;
  });
}

}  // namespace unquant::test
