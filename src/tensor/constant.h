// Values that no file has, for recipes that need them beside stored ones.
#pragma once

#include <array>
#include <bit>

#include "tensor/recipe.h"

namespace unquant {

/// A vector of F32 whose elements are all equal.
class Constant final : public Input {
 public:
  explicit Constant(float value, u64 count = 1)
      : Input("(a constant)", {.kind = FileInfo::Kind::file, .size = count * sizeof value}),
        bytes_(std::bit_cast<std::array<u8, sizeof value>>(value)),
        tensor_{fmt::format("{}", value), DType::F32, {count}, this, 0, count * sizeof value} {}

  const StoredTensor& tensor() const { return tensor_; }

  void read(const Stripes& stripes, u8* out) const override {
    for (u64 i = 0; i < stripes.bytes(); ++i) out[i] = bytes_[(stripes.offset + i) % bytes_.size()];
  }
  void release(u64 /*offset*/, u64 /*length*/) const override {}
  void check_unchanged() const override {}

 private:
  std::array<u8, sizeof(float)> bytes_;
  StoredTensor tensor_;
};

}  // namespace unquant
