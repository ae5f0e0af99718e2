// Values that no file has, for recipes that need them beside stored ones.
#pragma once

#include <cstring>

#include "base/text.h"
#include "tensor/recipe.h"

namespace unquant {

/// A tensor that repeats a few bytes.
class Constant final : public Input {
 public:
  Constant(std::string name, DType dtype, Shape shape, std::string pattern)
      : Input("(a constant)",
              {.kind = FileInfo::Kind::file, .size = element_count(shape) * dtype_width(dtype)}),
        pattern_(std::move(pattern)),
        tensor_{std::move(name), dtype, std::move(shape), this, 0, size()} {}

  /// A vector of F32 whose elements are all equal.
  explicit Constant(float value, u64 count = 1)
      : Constant(fmt::format("{}", value), DType::F32, {count}, bytes_of_number(value)) {}

  const StoredTensor& tensor() const { return tensor_; }

  void read(const Stripes& stripes, u8* out) const override {
    const u64 total = stripes.bytes();
    u64 done = std::min<u64>(pattern_.size(), total);
    for (u64 i = 0; i < done; ++i) out[i] = pattern_[(stripes.offset + i) % pattern_.size()];
    for (; done < total; done *= 2) std::memcpy(out + done, out, std::min(done, total - done));
  }
  void release(u64 /*offset*/, u64 /*length*/) const override {}
  void check_unchanged() const override {}

 private:
  std::string pattern_;
  StoredTensor tensor_;
};

}  // namespace unquant
