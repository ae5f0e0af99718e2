// What a run does next about a DEST on a mount. Everything here is a pure function.
//
// Without a folder to rename, nothing can fence off a run that has fallen behind. So each change is
// made known first, by a marker, and the run then checks that it may still go ahead:
//
//   probe     Try renaming a file. If that works, all files are first written in the work folder.
//   announce  Say that DEST is about to change. Of two plans that do, at least one sees the other.
//   evict     End the rival's round, which it checks for each file, and delete what it has staged.
//   clear     Delete the old files, the config and the index first.
//   write, or move_in
//             Claim each final name, and create the file there or rename it there. The index and
//             the config come last.
//   seal      End our own round, and remove the work folder.
//
// A dead run's claims are taken over by the next run of its plan, and evicted by any other.
#pragma once

#include "destination/decision.h"
#include "destination/mount_state.h"

namespace unquant {

/// How files get their final names.
enum class Placing : u8 { unknown, by_renaming, in_place };

/// All that the next step depends on.
struct MountSituation {
  enum class Announcement : u8 { none, standing, voided };

  Situation::Existing unclaimed = Situation::Existing::none;
  Situation::Work work = Situation::Work::empty;
  Placing placing = Placing::unknown;
  Announcement announcement = Announcement::none;  ///< This run's.
  bool all_placed = false;
  bool obstructed = false;  ///< Old files must go before this run's next ones can come.
  bool taken = false;       ///< Another run of this plan is at work on those next files.
  bool rivals = false;
  bool hesitated = false;  ///< It has given rivals time to show that they are alive.
  bool overwrite = false;
  bool part = false;
};

enum class MountStep : u8 {
  finish,    ///< DEST holds the checkpoint.
  refuse,    ///< DEST is in the way.
  compare,   ///< Compare DEST with what the plan would write.
  give_way,  ///< A rival has evicted this run.
  seal,
  leave_to_others,
  wait,  ///< For another run of this plan.
  // Those that lead to writing.
  probe,
  stage,  ///< Write files in the work folder.
  announce,
  hesitate,
  evict,
  clear,
  write,
  move_in,
};

MountStep decide(const MountSituation& now);

/// What a run knows beyond what it can see.
struct MountMemory {
  std::optional<Verdict> verdict;
  Placing placing = Placing::unknown;
  std::optional<Marker> announcement;
  bool hesitated = false;

  /// The turns that this run took itself or found when it came. A later one is a live run's.
  Turns known_turns;
  bool began_side_files = false;
};

struct MountAssessment {
  MountSituation situation;
  FinishedFiles finished;               ///< Those that need not be written again.
  std::vector<size_t> next;             ///< The files to write or to move in.
  std::vector<ExistingFile> obstacles;  ///< The old files to delete before those.
};

/// `share` are the positions in the plan of the shards that this run is to write.
MountAssessment assess(const Plan& plan, std::span<const size_t> share,
                       const ConvertOptions& options, const MountState& state,
                       const MountMemory& memory);

}  // namespace unquant
