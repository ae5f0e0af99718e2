// Holding the Hub's files to their hashes, as the shards that are made from them are finished.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <span>

#include "plan/plan.h"
#include "stream/resources.h"

namespace unquant {

/// The files that a planned file is made from.
std::set<const Input*> sources_of(const Plan& plan, const PlannedFile& file);

class SourceHashes {
 public:
  /// Chooses the files of which these shards need nearly every byte. Any other would cost a
  /// download.
  SourceHashes(const Plan& plan, std::span<const PlannedFile* const> shards,
               const Resources& resources);

  /// Call it before a shard counts as finished, from any thread. Throws `Error` if the shard is the
  /// last to need some file, and that has another hash than the Hub lists.
  void finish(const PlannedFile& shard);

 private:
  const Plan& plan_;
  std::mutex mutex_;
  std::map<const Input*, size_t> shards_to_come_;
};

/// The paths of the Hub's files that these shards are made from, and that have not been checked.
std::vector<std::string> unchecked_sources(const Plan& plan, std::span<const size_t> shards);

}  // namespace unquant
