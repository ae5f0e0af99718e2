// safetensors: its strict header check, whose results lie inside the file, and writing a header.
#pragma once

#include "container/container.h"

namespace unquant {

Container safetensors_row();

inline constexpr u64 max_header_bytes = 100'000'000;
inline constexpr u64 hub_header_bytes = 25'000'000;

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
