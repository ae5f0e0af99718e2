// What is at DEST, as a value.
#pragma once

#include "destination/work_folder.h"

namespace unquant {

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
  /// Those that a loader starts from come first, which is the order in which to take them away.
  std::vector<ExistingFile> existing;
  FinishedFiles finished;  ///< In this plan's work folder.
  std::optional<Publication> publication;
  std::vector<WorkName> others;  ///< Every other work folder that could write the same names.
};

std::vector<ExistingFile> find_existing(const Plan& plan);

/// DEST as it was at one moment, though other runs may be changing it. Nothing if it would not stay
/// still for long enough.
std::optional<DestinationState> observe(const Plan& plan, const WorkFolder& work);

}  // namespace unquant
