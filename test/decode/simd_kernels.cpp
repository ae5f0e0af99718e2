// Puts each SIMD target through kernel_test.cpp, between pages that fault.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <new>

#include "decode/cpu/simd.h"
#include "decode/fast_kernel.h"
#include "support/catch.h"

namespace unquant::test {
namespace {

/// Memory with an inaccessible page on either side.
class Fenced {
 public:
  Fenced() {
    void* start = mmap(nullptr, size + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    first_ = static_cast<u8*>(start) + page_;
    if (mprotect(first_, size, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  }
  Fenced(const Fenced&) = delete;
  Fenced& operator=(const Fenced&) = delete;
  ~Fenced() { munmap(first_ - page_, size + 2 * page_); }

  /// Copies `bytes` so that they touch one fence or the other.
  u8* put(std::span<const u8> bytes, bool at_end) {
    if (bytes.size() > size) throw std::bad_alloc();
    u8* start = at_end ? first_ + size - bytes.size() : first_;
    std::ranges::copy(bytes, start);
    return start;
  }

 private:
  static constexpr u64 size = 2 * MiB;
  const u64 page_ = sysconf(_SC_PAGESIZE);
  u8* first_ = nullptr;
};

class SimdKernel final : public FastKernel {
 public:
  SimdKernel(const SimdTarget& target, bool at_end) : target_(target), at_end_(at_end) {}

  std::string name() const override {
    return std::string(target_.name) + (at_end_ ? ", fenced behind" : ", fenced in front");
  }

  void load(const OwnedSlice& slice) override {
    size_t used = 0;
    slice_ = slice.placed([&](std::span<const u8> bytes) {
      if (used == arrays_.size()) arrays_.emplace_back();
      return arrays_[used++].put(bytes, at_end_);
    });
  }

  bool decode(const Rect& rect, DType dtype, std::span<u8> out) override {
    u8* fenced = out_.put(out, at_end_);
    const bool finite = target_.decode(slice_, rect, dtype, fenced);
    std::copy_n(fenced, out.size(), out.begin());
    return finite;
  }

 private:
  SimdTarget target_;
  bool at_end_;
  std::deque<Fenced> arrays_;
  Fenced out_;
  Slice slice_;
};

TEST_CASE("the SIMD targets that this processor has are in use", "[targets]") {
  std::string names;
  for (const SimdTarget& target : simd_targets()) names += std::string(target.name) + " ";
  WARN("SIMD targets under test: " << names);
#if defined(__aarch64__)
  CHECK(names == "neon ");
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) CHECK_THAT(names, has_substring("avx2"));
#endif
}

}  // namespace

std::vector<std::unique_ptr<FastKernel>> fast_kernels() {
  std::vector<std::unique_ptr<FastKernel>> kernels;
  for (const SimdTarget& target : simd_targets()) {
    for (const bool at_end : {true, false}) {
      kernels.push_back(std::make_unique<SimdKernel>(target, at_end));
    }
  }
  return kernels;
}

}  // namespace unquant::test
