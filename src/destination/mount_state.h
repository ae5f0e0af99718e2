// What is at a DEST on a mount, as a value.
#pragma once

#include "destination/marker.h"
#include "destination/state.h"

namespace unquant {

/// How many turns each file has had, by position in the plan.
using Turns = std::map<size_t, u64>;

inline u64 turns_of(const Turns& turns, size_t file) {
  const auto found = turns.find(file);
  return found == turns.end() ? 0 : found->second;
}

struct MountState {
  std::vector<ExistingFile> existing;   ///< In the order in which to delete them.
  std::vector<ExistingFile> unclaimed;  ///< Those of them that are not this plan's own work.

  u64 round = 0;                  ///< The one that is going on, or else the next.
  std::set<std::string> markers;  ///< Of that round.
  Turns turns;
  std::set<size_t> claimed;
  std::set<size_t> under_way;  ///< Claimed, and their last turn has not ended.
  FinishedFiles placed;        ///< Under their final names.
  FinishedFiles staged;        ///< In the work folder. Each has the name of its marker.

  std::vector<WorkName> others;  ///< The work folders of other plans for this DEST.
  std::vector<WorkName> rivals;  ///< Those, alive or dead, that have set about changing it.

  bool has(const Marker& marker) const { return markers.contains(marker.text()); }
  bool operator==(const MountState&) const = default;
};

/// Nothing if DEST would not stay still for long enough.
std::optional<MountState> observe_mount(const Plan& plan, const WorkFolder& work);

}  // namespace unquant
