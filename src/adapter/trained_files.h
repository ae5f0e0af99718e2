// What an adapter's folder holds besides the adapter. All of it that was trained reaches the
// output, or stops the run.
#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"

namespace unquant {

struct TrainedChanges {
  std::vector<Path> replaced_folders;    ///< Modules of the base that have been trained whole.
  std::optional<u64> grown_token_count;  ///< Of the new tokenizer, if that is longer than the old.
};

/// Lays the files of `folder`, whose adapter is in `weights`, over the side files of `base`.
/// Reports weights that have no place.
TrainedChanges bring_trained_files(const Path& folder, const Path& weights, Checkpoint& base,
                                   Findings& findings);

}  // namespace unquant
