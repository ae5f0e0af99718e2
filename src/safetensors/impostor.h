#pragma once

#include <optional>
#include <string_view>

#include "core/integers.h"

namespace unquant {

inline constexpr u64 impostor_sample_bytes = 512;

inline bool is_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

/// What a file that starts with `start` really is, and what to do about it.
std::optional<std::string_view> identify_impostor(std::string_view start);

}  // namespace unquant
