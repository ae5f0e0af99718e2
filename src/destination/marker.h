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
#pragma once

#include <optional>

#include "core/integers.h"
#include "destination/workplace.h"

namespace unquant {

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

}  // namespace unquant
