// What a run does next about DEST. Everything here is a pure function.
#pragma once

#include "destination/state.h"

namespace unquant {

/// All that the next step depends on.
struct Situation {
  /// The files at DEST that the plan would replace or contradict.
  enum class Existing : u8 {
    none,
    same_sizes,  ///< Exactly the plan's names and sizes, but not compared yet.
    same_bytes,
    different,
  };
  /// How far the work folder is.
  enum class Work : u8 {
    empty,
    begun,        ///< Some of this run's share is still missing.
    share_done,   ///< Only the shards of other `--part` jobs are missing.
    shards_done,  ///< Only the index, the config and side files are missing.
    done,
  };
  /// How far an attempt to publish this plan is.
  enum class Publishing : u8 {
    none,
    incomplete,  ///< Begun on a folder that lacks a file.
    clearing,    ///< Old files may still have to go.
    moving,      ///< New files are moving in.
    blocked,     ///< The same, but a file has the name that one of them needs.
    moved,       ///< All are in.
    broken,      ///< One is neither waiting nor in DEST.
  };

  Existing existing = Existing::none;
  Work work = Work::empty;
  Publishing publishing = Publishing::none;
  bool rivals = false;  ///< Another attempt to publish here exists, alive or dead.
  bool overwrite = false;
  bool single_file = false;
  bool resumes_replacing = false;  ///< Finished files wait, and nothing of theirs is in DEST yet.
};

enum class Step : u8 {
  finish,   ///< DEST holds the checkpoint.
  refuse,   ///< DEST is in the way.
  compare,  ///< Compare DEST with what the plan would write.
  write_shards,
  leave_to_others,  ///< This share is done, and other jobs will publish.
  write_rest,
  // The steps of publishing, which publishing.h explains.
  announce,
  withdraw,
  evict_rivals,
  clear,
  commit,
  move_in,
  discard,
};

Step decide(const Situation& situation);

/// The result of comparing these files with the plan. It is void once they change.
struct Verdict {
  std::vector<ExistingFile> files;
  bool same = false;
};

/// What a run knows beyond what it can see.
struct RunMemory {
  std::optional<Verdict> verdict;
  bool moved_files = false;  ///< It has taken part in moving files into DEST.
};

Situation::Existing assess_existing(const Plan& plan, const std::vector<ExistingFile>& existing,
                                    const std::optional<Verdict>& verdict);
Situation::Work assess_work(const Plan& plan, std::span<const size_t> share,
                            const FinishedFiles& finished);

/// `share` are the positions in the plan of the shards that this run is to write.
Situation assess(const Plan& plan, std::span<const size_t> share, bool overwrite,
                 const DestinationState& state, const RunMemory& memory);

}  // namespace unquant
