// Puts each SIMD target through cases.cpp, between pages that fault.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <new>
#include <random>

#include "kernels/cpu/simd.h"
#include "support/catch.h"
#include "unit/kernels/fast_kernel.h"
#include "unit/kernels/formulas.h"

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
    const bool finite =
        target_.decode(slice_, rect, dtype, fenced, output_rect(slice_, rect).columns);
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

void require_match(const OwnedSlice& slice, const Rect& rect, DType dtype) {
  static const auto kernels = fast_kernels();
  const Expected expected = reference_result(slice.view(), rect, {dtype});
  for (const auto& kernel : kernels) {
    CAPTURE(kernel->name(), rect.row, rect.column, rect.rows, rect.columns, dtype);
    std::vector<u8> got = expected.bytes;
    for (u8& byte : got) byte = ~byte;
    kernel->load(slice);
    const bool finite = kernel->decode(rect, dtype, got);
    REQUIRE(finite == !expected.anomalies.any());
    if (finite) REQUIRE(first_difference(got, expected.bytes) == -1);
  }
}

TEST_CASE("SIMD kernels undo a rotation of any size in any rectangle", "[rotation]") {
  std::mt19937_64 random(6);
  for (SampleKind kind : rotated_sample_kinds()) {
    for (const u32 group : {4, 16, 64, 256, 1024, 4096}) {
      CAPTURE(kind.name, group);
      kind.coding.block_values = group;
      for (u32 round = 0; round < 8; ++round) {
        kind.transposed = round % 2 == 1;
        kind.extras = round % 4 < 2 ? SampleKind::none : SampleKind::factors;
        const u64 groups = 1 + random() % (group < 1024 ? 2500 / group : 3);
        OwnedSlice slice = OwnedSlice::sample(kind, 1 + random() % 20, groups * group, random());
        slice.row_divisors.clear();
        Rect rect = slice.whole();
        if (round >= 3) {
          rect = {random() % slice.rows, random() % slice.columns};
          rect.rows = 1 + random() % (slice.rows - rect.row);
          rect.columns = 1 + random() % (slice.columns - rect.column);
        }
        if (round == 7) slice.scales[rect.row] = std::numeric_limits<float>::max();
        require_match(slice, rect, output_types[round % 3]);
      }
    }
  }
}

TEST_CASE("SIMD kernels hold the largest sums of a rotation", "[rotation]") {
  for (const u32 group : {u64{256}, largest_rotated_group}) {
    // Each row is a row of the matrix at full strength, with either sign.
    SampleKind kind = rotated_sample_kinds().front();
    kind.coding.block_values = group;
    OwnedSlice slice = OwnedSlice::sample(kind, 2, group);
    for (u64 i = 0; i < group; ++i) {
      slice.codes[i] = hadamard_entry(i, 5) > 0 ? 0x7F : 0x80;
      slice.codes[group + i] = ~slice.codes[i];
    }
    require_match(slice, slice.whole(), DType::F32);
  }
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
