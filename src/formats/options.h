// What the user says about a checkpoint's quantization.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/integers.h"

namespace unquant {

struct BlockSize {
  u64 rows;
  u64 columns;
  auto operator<=>(const BlockSize&) const = default;
};

/// --scale WEIGHT=SCALE. One `*` on both sides stands for the same text.
struct ScalePair {
  std::string weight;
  std::string scale;

  /// The name that it gives the scale of `name`, if it is about that weight.
  std::optional<std::string> scale_of(std::string_view name) const;
};

struct FormatOptions {
  std::optional<BlockSize> block_size;
  std::vector<ScalePair> pairs;
  bool detect = true;
  std::map<std::string, std::string, std::less<>> assumptions;

  /// Empty if nothing is assumed about `key`.
  std::string_view assumed(std::string_view key) const {
    const auto found = assumptions.find(key);
    return found == assumptions.end() ? std::string_view() : found->second;
  }
};

}  // namespace unquant
