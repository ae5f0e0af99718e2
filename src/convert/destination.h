// What is already at DEST.
#pragma once

#include "convert/plan.h"

namespace unquant {

struct Obstacle {
  Path name;  ///< Relative to the plan's folder.
  std::optional<FileInfo> file;

  bool operator==(const Obstacle&) const = default;
};

/// The files that `plan` would replace or contradict. Those that loaders start from come first.
std::vector<Obstacle> find_obstacles(const Plan& plan);

/// Whether the obstacles are exactly the plan's files, by name and size.
bool looks_finished(const Plan& plan, const std::vector<Obstacle>& obstacles);

/// Throws if DEST is SOURCE itself. Needs nothing to be read.
void refuse_same_path(const Path& source, const Path& destination);

/// Throws if DEST is a file among the source's shards that is no earlier output of them.
void refuse_member_of_source(const Path& destination, const Model& source);

/// Throws if an obstacle is one of the inputs by any link, or is something no flag may replace.
void refuse_irreplaceable(const Plan& plan, const std::vector<Obstacle>& obstacles,
                          const Checkpoint& source);

[[noreturn]] void refuse_obstacles(const Plan& plan, const std::vector<Obstacle>& obstacles);

}  // namespace unquant
