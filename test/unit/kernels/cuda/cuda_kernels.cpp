// Puts the CUDA kernels through cases.cpp, on a real device or on the double.
#include <algorithm>
#include <deque>

#include "kernels/cuda/resources.h"
#include "support/catch.h"
#include "unit/kernels/cuda/device.h"
#include "unit/kernels/fast_kernel.h"

namespace unquant::test {
namespace {

class CudaKernel final : public FastKernel {
 public:
  CudaKernel() { flag_.reserve(sizeof(u32)); }

  std::string name() const override { return name_; }

  void load(const OwnedSlice& slice) override {
    // Allocations of the exact size let the sanitizers see any read past an array.
    arrays_.clear();
    slice_ = slice.placed([&](std::span<const u8> bytes) {
      u8* copy = arrays_.emplace_back(*runtime_).reserve(bytes.size());
      runtime_->upload(copy, bytes.data(), bytes.size(), stream_.get());
      return copy;
    });
    runtime_->wait(stream_.get());
  }

  bool decode(const Rect& rect, DType dtype, std::span<u8> out) override {
    constexpr u64 margin = 1024;
    constexpr u8 mark = 0xA5;
    std::vector<u8> framed(margin + out.size() + margin, mark);
    std::ranges::copy(out, &framed[margin]);
    u8* device = out_.reserve(framed.size());
    u32 flag = 0;

    runtime_->upload(device, framed.data(), framed.size(), stream_.get());
    runtime_->clear(flag_.data(), sizeof flag, stream_.get());
    runtime_->launch({slice_, rect, dtype, device + margin, reinterpret_cast<u32*>(flag_.data())},
                     stream_.get());
    runtime_->download(framed.data(), device, framed.size(), stream_.get());
    runtime_->download(&flag, flag_.data(), sizeof flag, stream_.get());
    runtime_->wait(stream_.get());

    REQUIRE(std::count(framed.begin(), framed.begin() + margin, mark) == margin);
    REQUIRE(std::count(framed.end() - margin, framed.end(), mark) == margin);
    std::copy_n(&framed[margin], out.size(), out.begin());
    return flag == 0;
  }

 private:
  std::unique_ptr<cuda::Runtime> runtime_ = open_device();
  std::string name_ = runtime_->name();
  std::deque<cuda::DeviceMemory> arrays_;
  cuda::DeviceMemory out_{*runtime_};
  cuda::DeviceMemory flag_{*runtime_};
  cuda::OwnedStream stream_{*runtime_};
  Slice slice_;
};

}  // namespace

std::vector<std::unique_ptr<FastKernel>> fast_kernels() {
  std::vector<std::unique_ptr<FastKernel>> kernels;
  kernels.push_back(std::make_unique<CudaKernel>());
  return kernels;
}

}  // namespace unquant::test
