// The `*.safetensors.index.json` that says which shard holds each tensor.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/finding.h"

namespace unquant {

struct Index {
  struct Entry {
    std::string tensor;
    size_t shard;
  };

  std::string path;
  std::vector<std::string> shards;  ///< Relative to the index's folder, and never outside it.
  std::vector<Entry> entries;
  bool has_metadata = false;
  std::optional<double> total_size;
  std::optional<double> total_parameters;
};

/// Reports every fault to `findings`. Nothing if the index is unusable.
std::optional<Index> parse_index(std::string text, const std::string& path, Findings& findings);

std::string encode_index(const Index& index, u64 total_size);

}  // namespace unquant
