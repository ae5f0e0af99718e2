// The hidden folder in which a conversion gathers its files. Several runs may share it, unlocked.
//
//   N.HOST-PID-RANDOM.tmp   file N of the plan, being written
//   N[+TAG...]              file N, finished
//
// A tag limits which runs may use a finished file: `zero-scale`, `non-finite`, `saturate` and `inf`
// name a check that was relaxed to write it, and `unsynced-BOOT` the boot during which it can be
// trusted. Runs that differ only in their side files share a folder and its shards, so every other
// file has the tag `side-HASH`, which stands for all the side files of its run.
#pragma once

#include <map>
#include <set>
#include <string>

#include "checkpoint/file_names.h"
#include "output/fingerprint.h"
#include "output/plan.h"
#include "storage/files.h"

namespace unquant {

using Tags = std::set<std::string, std::less<>>;

/// Where a plan's files are written, and how each comes to count as finished. Files are positions
/// in the plan. Any thread may call.
class Workplace {
 public:
  Workplace() = default;
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  virtual ~Workplace() = default;

  /// Whether files are to be synced.
  virtual bool sync() const = 0;

  /// A path that does not exist yet, at which this run alone is to create the file.
  virtual Path claim(size_t file) const = 0;

  /// The file has been created, and is still empty. Throws if it should not have been after all.
  virtual void confirm() const {}

  /// The file has been written and closed. `relaxed` are the checks that it needed relaxed.
  virtual void commit(const Path& path, size_t file, const Tags& relaxed) const = 0;

  /// The file, which has been created and closed, will not be finished. Does not throw.
  virtual void abandon(const Path& path, size_t file) const = 0;

  /// The file has been committed, but its source has turned out to be damaged.
  virtual void retract(const Path& path, size_t file) const = 0;
};

struct FinishedFile {
  std::string name;
  Tags relaxed;  ///< The checks that were relaxed to write it.
  bool synced = true;

  bool operator==(const FinishedFile&) const = default;
};

/// By position in the plan.
using FinishedFiles = std::map<size_t, FinishedFile>;

/// Those of `files` that are not among `finished`.
std::vector<size_t> unfinished(std::vector<size_t> files, const FinishedFiles& finished);

/// The positions in the plan from `first` on.
std::vector<size_t> files_from(const Plan& plan, size_t first);

/// "+a+b"
std::string tags_text(const Tags& tags);

/// The tags in "NAME+a+b".
Tags tags_in(std::string_view name);

class WorkFolder final : public Workplace {
 public:
  /// `relaxed` are the checks that this run relaxes.
  WorkFolder(const Plan& plan, const Fingerprint& fingerprint, Tags relaxed, bool sync);

  const WorkName& name() const { return name_; }
  Path path() const { return path_of(name_); }
  Path path_of(const WorkName& name) const { return plan_.folder / name.text(); }
  bool sync() const override { return sync_; }

  /// Whether this run would write the same bytes as one that needed these checks relaxed.
  bool accepts(Tags relaxed) const;

  /// The tags that tie a file, by its position in the plan, to this run's side files. A shard has
  /// none.
  Tags side_tags(size_t file) const;
  const std::string& side_tag() const { return side_tag_; }

  /// The tags for a file that this run has written with `relaxed`.
  Tags tags_for(size_t file, Tags relaxed) const;

  /// What the tags in `name` say, unless they forbid this run to use the file.
  std::optional<FinishedFile> usable(const std::string& name) const {
    return usable(name, relaxed_);
  }

  /// HOST-PID-RANDOM
  std::string new_writer() const;

  /// Whether `writer` will write no more to `scratch`.
  bool has_left(std::string_view writer, const Path& scratch) const;

  void create() { create(path()); }

  /// Makes any folder, so that `remove_if_unused` knows of it.
  void create(const Path& folder);

  /// Makes the entries of DEST and its subfolders durable.
  void sync_folders() const;

  /// The finished files that this run may use.
  FinishedFiles finished() const { return finished_in(name_, relaxed_); }

  /// The finished files of this plan in `folder` that needed at most `relaxed`.
  FinishedFiles finished_in(const WorkName& folder, const Tags& relaxed) const;

  /// A scratch file.
  Path claim(size_t file) const override;

  /// Gives a closed scratch file its finished name. Throws `not_found` if another run has moved the
  /// folder.
  void commit(const Path& scratch, size_t file, const Tags& relaxed) const override;

  void abandon(const Path& scratch, size_t /*file*/) const override { remove_quietly(scratch); }

  void retract(const Path& scratch, size_t file) const override;

  /// Removes scratch files whose writers are dead or whose work another run has finished.
  void remove_stale_scratch() const;

  /// Removes the folders that `create` made, if nothing is in them.
  void remove_if_unused();

 private:
  std::optional<FinishedFile> usable(const std::string& name, const Tags& relaxed) const;

  const Plan& plan_;
  WorkName name_;
  std::string side_tag_;
  Tags relaxed_;
  bool sync_;
  std::string boot_;
  std::vector<Path> created_;
};

}  // namespace unquant
