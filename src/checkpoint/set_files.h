// Which safetensors files form a set: those of a folder, those of an index, or one on its own.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/weight_set.h"
#include "container/index.h"
#include "storage/store.h"

namespace unquant {

struct SetFiles {
  std::string stem{};
  std::string variant{};
  std::optional<Index> index{};
  std::vector<std::string> shards{};  ///< Those that exist, relative to the folder, in order.
  bool complete = true;
  bool stray = false;
  bool accessory = false;
};

std::optional<Index> read_index(const Store& store, const Path& path, Findings& findings);

/// The set that `index` lists. Reports the shards that are missing from `folder`.
SetFiles files_of_index(const Store& store, Index index, const Path& folder, Findings& findings);

/// Sorts the shards and indexes called `names` into a set for each variant of the model, and one
/// for each accessory. Other files are reported, and `validate` gets them as stray sets.
std::vector<SetFiles> sort_into_sets(const Store& store, const Path& folder,
                                     std::span<const std::string> names, Findings& findings);

/// Fills `set` with the tensors of the file `path` in `folder`. If an index there lists the file,
/// borrows those of its other shards, and returns that index's path.
std::optional<Path> gather_lone_file(const Store& store, WeightSet& set, const Path& path,
                                     const Path& folder, const OpenOptions& options,
                                     Findings& findings);

}  // namespace unquant
