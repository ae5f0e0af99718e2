// What a run does next about DEST. Everything here is a pure function.
#pragma once

#include "output/work_folder.h"

namespace unquant {

// What is at DEST, as a value.

/// A file that the plan would replace, or that it supersedes.
struct ExistingFile {
  Path name;                     ///< Relative to the plan's folder.
  std::optional<FileInfo> info;  ///< Nothing for a broken link.

  bool operator==(const ExistingFile&) const = default;
};

/// Whether a loader starts from it, as from a config or an index.
bool is_entry_point(const ExistingFile& file);

/// Whether two conversions can want the same name. One into a folder and one into a file of that
/// folder can.
bool may_collide(const WorkName& a, const WorkName& b);

/// An attempt, by any run, to publish this plan.
struct Publication {
  WorkName folder;
  FinishedFiles waiting;  ///< Those not yet moved into DEST.

  bool operator==(const Publication&) const = default;
};

struct DestinationState {
  /// Files that a loader starts from come first, which is the order in which to take them away.
  std::vector<ExistingFile> existing;
  FinishedFiles finished;  ///< In this plan's work folder.
  std::optional<Publication> publication;
  std::vector<WorkName> others;  ///< Every other work folder that could write the same names.
};

std::vector<ExistingFile> find_existing(const Plan& plan);

/// DEST as it was at one moment, though other runs may be changing it. Nothing if it would not stay
/// still for long enough.
std::optional<DestinationState> observe(const Plan& plan, const WorkFolder& work);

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
  // The steps of publishing, which folder_destination.cpp explains.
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
