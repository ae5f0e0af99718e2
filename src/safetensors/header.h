// The strict header check. Whatever it returns can be trusted to lie inside the file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/block_types.h"
#include "core/dtype.h"
#include "core/finding.h"
#include "core/shape.h"
#include "io/input.h"

namespace unquant {

inline constexpr u64 max_header_bytes = 100'000'000;
inline constexpr u64 hub_header_bytes = 25'000'000;

using Metadata = std::map<std::string, std::string, std::less<>>;

struct StoredTensor {
  std::string name;
  DType dtype{};
  Shape shape;
  const Input* file = nullptr;
  u64 offset = 0;  ///< From the start of the file.
  u64 bytes = 0;

  /// For a quantized tensor of a GGUF file. Its `dtype` is then U8, and its last axis counts bytes.
  const BlockType* blocks = nullptr;

  size_t rank() const { return shape.size(); }
  u64 elements() const { return element_count(shape); }
  Location location() const { return {file->path(), name}; }

  // As its file states them, which for blocks is not as bytes.
  std::string_view type_name() const { return blocks ? blocks->name : dtype_name(dtype); }
  Shape value_shape() const;

  /// "F32 [2, 3]"
  std::string type_text() const;
};

struct Header {
  std::vector<StoredTensor> tensors;  ///< By offset.
  Metadata metadata;
  u64 data_offset = 0;
  bool complete = false;  ///< No entry had to be left out.
};

/// Reports every fault to `findings`, and returns the entries that are sound.
Header read_header(const Input& file, Findings& findings);

}  // namespace unquant
