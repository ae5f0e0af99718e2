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

#include <optional>

#include "base/integers.h"
#include "output/decision.h"
#include "output/fill.h"
#include "output/work_folder.h"

namespace unquant {

// The names in a work folder on a mount. All but `data` are empty files, made once and never
// changed, because a mount may be unable to rename, to reopen or even to delete.
//
//   rROUND.WRITER.probe, .renamed         to find out whether files can be renamed
//   rROUND.WRITER.placing                 that run is about to change DEST
//   rROUND.FILE.0.WRITER.data             file FILE of the plan, written here to be renamed later
//   rROUND.FILE.0.WRITER.staged[+TAG...]  that data has been closed
//   rROUND.FILE.TURN.claim[+TAG]          whatever has the file's final name is this plan's
//   rROUND.FILE.TURN.closed[+TAG...]      it has been written under that name, and closed
//   rROUND.FILE.TURN.WRITER.closed[+...]  the same, once that writer's data has left this folder
//   rROUND.finished, .abandoned           the round is over
//
// Each new try at a file is the next turn, and only the last turn counts. Ending a round voids all
// its markers in one step, so that a folder can be removed slowly, or be used again if it cannot be
// removed. Tags are those of work_folder.h.

struct Marker {
  enum class Kind : u8 {
    probe,
    renamed,
    placing,
    data,
    staged,
    claim,
    closed,
    finished,
    abandoned
  };

  u64 round = 0;
  Kind kind = Kind::probe;
  size_t file = 0;
  u64 turn = 0;
  std::string writer{};
  Tags tags{};

  bool concerns_file() const { return kind >= Kind::data && kind <= Kind::closed; }

  /// The data that a `staged` or `closed` marker speaks of.
  Marker data() const { return {round, Kind::data, file, 0, writer}; }

  std::string text() const;
};

std::optional<Marker> parse_marker(std::string_view name);

// What is at a DEST on a mount, as a value.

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
  bool replaced = false;    ///< The unclaimed files are no longer those that this run first saw.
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
  std::vector<ExistingFile> first_unclaimed;

  /// The turns that this run took itself or found when it came. A later one is a live run's.
  Turns known_turns;
  bool began_side_files = false;

  /// The other jobs may have left by now, so even a `--part` job must see the whole plan through.
  bool may_have_deleted_new_file = false;
  /// It has, and the rest of DEST is this plan's, so it may replace that without `--overwrite`.
  bool repairs = false;
};

struct MountAssessment {
  MountSituation situation;
  FinishedFiles finished;               ///< Those that need not be written again.
  std::vector<size_t> next;             ///< The files to write or to move in.
  std::vector<ExistingFile> obstacles;  ///< The old files to delete before those.
};

/// `share` are the positions in the plan of the shards that this run is to write.
MountAssessment assess(const Plan& plan, std::span<const size_t> share,
                       const DeliveryOptions& options, const MountState& state,
                       const MountMemory& memory);

}  // namespace unquant
