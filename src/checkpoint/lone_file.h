// One file as the source, and the neighbours that an index ties it to.
#pragma once

#include "checkpoint/weight_set.h"

namespace unquant {

/// Fills `set` with the tensors of the file `path` in `folder`. If an index there lists the file,
/// borrows those of its other shards, and returns that index's path.
std::optional<Path> gather_lone_file(const Store& store, WeightSet& set, const Path& path,
                                     const Path& folder, Findings& findings);

}  // namespace unquant
