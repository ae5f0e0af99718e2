#pragma once

#include <memory>
#include <string>
#include <vector>

#include "unit/kernels/owned_slice.h"

namespace unquant::test {

/// A SIMD target or a CUDA device, as cases.cpp sees it.
class FastKernel {
 public:
  FastKernel() = default;
  FastKernel(const FastKernel&) = delete;
  FastKernel& operator=(const FastKernel&) = delete;
  virtual ~FastKernel() = default;

  virtual std::string name() const = 0;

  /// Copies each array to memory of its own, where reading past its end shows.
  virtual void load(const OwnedSlice& slice) = 0;

  /// Decodes from the loaded slice over a copy of `out`, and copies that back. Fails the test on a
  /// write outside it. Returns whether the kernel says that all is finite.
  virtual bool decode(const Rect& rect, DType dtype, std::span<u8> out) = 0;
};

/// Each test program links one definition.
std::vector<std::unique_ptr<FastKernel>> fast_kernels();

}  // namespace unquant::test
