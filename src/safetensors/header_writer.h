#pragma once

#include <span>

#include "safetensors/header.h"

namespace unquant {

struct HeaderEntry {
  std::string_view name;
  DType dtype;
  std::span<const u64> shape;
  u64 bytes;
};

/// All that precedes the data of a file whose tensors lie back to back, in this order.
std::string encode_header(std::span<const HeaderEntry> entries, const Metadata& metadata);

}  // namespace unquant
