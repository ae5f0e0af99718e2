#pragma once

#include <optional>
#include <string_view>

#include "core/integers.h"

namespace unquant {

inline constexpr u64 impostor_sample_bytes = 512;

/// What a file that starts with `start` really is, and what to do about it.
std::optional<std::string_view> identify_impostor(std::string_view start);

}  // namespace unquant
