// Rows of a tensor in memory, which may be the file's own pages.
//
// Encoding is slow enough to hide the wait for memory, so it gains from mapping what would
// otherwise be copied out of the page cache. A transposed weight is not gone through in order, and
// is quicker to copy.
#pragma once

#include "kernels/encode/kernels.h"
#include "storage/input.h"

namespace unquant::encode {

struct Slab {
  Rows<const u8> rows;
  const Input* file = nullptr;
  std::unique_ptr<Mapping> mapping{};

  /// Has no mapping if the bytes are better read.
  static Slab map(const Input& input, u64 offset, u64 length, u64 pitch) {
    std::unique_ptr<Mapping> pages = input.map(offset, length);
    if (!pages) return {};
    const Rows<const u8> mapped{pages->data(), pitch};
    return {mapped, &input, std::move(pages)};
  }

  /// After the rows have been used. Throws `Error` if they were not all the file's.
  void check() const {
    if (mapping) file->check_intact(*mapping);
  }
};

}  // namespace unquant::encode
