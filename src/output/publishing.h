// Moving a finished conversion into DEST, with no locks.
//
// Cluster file systems have no locks to rely on, and a lock would outlive a killed run. What they
// do have is an atomic rename, so publishing is built from renames alone:
//
//   announce       The work folder becomes NAME.ATTEMPT.clearing.
//   evict_rivals   Every other attempt's folder moves into ours.
//   clear          The old files move into ours, the config and the index first.
//   commit         Ours becomes NAME.ATTEMPT.publishing.
//   move_in        The new files move out of it, the index and the config last.
//   discard        It is renamed once more, and removed.
//
// Every one of these renames has the attempt's folder in its source or in its target. So once that
// folder has been renamed, whether by its next stage or by a rival that evicts it, a run that still
// acts on the old name changes nothing, however long it was paused. And since each attempt is
// announced before it looks for rivals, of any two at least one sees the other. Together these keep
// two checkpoints from mixing. A dead run's attempt is evicted like any other, so it blocks nobody.
//
// Any run of the same plan may take the next step of an attempt, which is how a rerun rolls forward
// after a crash. A step that finds its folder gone just returns; the caller then looks again.
#pragma once

#include "output/decision.h"

namespace unquant {

class Publisher {
 public:
  Publisher(const Plan& plan, const WorkFolder& work) : plan_(plan), work_(work) {}

  /// Returns the new attempt, unless another run has moved the work folder first.
  std::optional<std::string> announce(const FinishedFiles& finished) const;

  /// Makes an attempt that cannot go on a work folder again.
  void withdraw(const WorkName& ours) const;

  void evict_rivals(const WorkName& ours, std::span<const WorkName> others, bool overwrite) const;
  void clear(const WorkName& ours, std::span<const ExistingFile> existing) const;
  void commit(const WorkName& ours) const;
  void move_in(const Publication& publication) const;

  /// Removes any work folder. It is renamed first, so that no run sees half of it.
  void discard(const WorkName& folder) const;

 private:
  const Plan& plan_;
  const WorkFolder& work_;
};

}  // namespace unquant
