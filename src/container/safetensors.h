// The strict header check. Whatever it returns can be trusted to lie inside the file.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/block_types.h"
#include "base/dtype.h"
#include "base/finding.h"
#include "base/integers.h"
#include "base/shape.h"
#include "storage/input.h"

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

inline constexpr u64 impostor_sample_bytes = 512;

inline bool is_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

/// What a file that starts with `start` really is, and what to do about it.
std::optional<std::string_view> identify_impostor(std::string_view start);

struct HeaderEntry {
  std::string_view name;
  DType dtype;
  std::span<const u64> shape;
  u64 bytes;
};

/// All that precedes the data of a file whose tensors lie back to back, in this order.
std::string encode_header(std::span<const HeaderEntry> entries, const Metadata& metadata);

}  // namespace unquant
