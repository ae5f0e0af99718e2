#pragma once

#include "model/output_types.h"
#include "stream/resources.h"

namespace unquant {

enum class OnOverflow : u8 { error, saturate, inf };

/// --part I/N
struct Share {
  u64 index = 0;
  u64 count = 1;
};

struct ConvertOptions {
  Path source;
  Path destination;
  std::vector<Path> adapters;  ///< Merged in this order.
  ModelOptions model;
  TypeOptions types;
  Resources resources;
  u64 max_shard_bytes = 5'000'000'000;
  OnOverflow on_overflow = OnOverflow::error;
  std::optional<Share> share;
  bool overwrite = false;
  bool sync = true;
  bool dry_run = false;
};

}  // namespace unquant
