// Producing the bytes of planned files: into the work folder, or against files that exist.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <span>

#include "engine/budget.h"
#include "engine/engine.h"
#include "engine/view.h"
#include "output/plan.h"
#include "output/shard_maker.h"
#include "output/work_folder.h"
#include "storage/output_file.h"

namespace unquant {

// Holding the Hub's files to their hashes, as the shards that are made from them are finished.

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

/// The tags of the checks that a run with these options relaxes.
Tags relaxed_checks(const ConvertOptions& options, const Policy& policy);

class Filler {
 public:
  Filler(const Plan& plan, const ConvertOptions& options, Findings& findings, Progress& progress)
      : plan_(plan), options_(options), findings_(findings), progress_(progress) {}

  /// Writes and commits `files`, which are positions in the plan. What is unfinished when it throws
  /// is removed.
  void write(std::span<const size_t> files, const Workplace& work);

  /// Whether DEST holds exactly these files. Nothing if it changed meanwhile.
  std::optional<bool> matches_destination(std::span<const size_t> files);

  u64 bytes_written() const { return bytes_written_; }
  std::optional<EngineReport> engine_report() const;

 private:
  /// Where one file's bytes go.
  class Target;
  class WrittenTarget;
  class ComparedTarget;
  using Opener = std::function<std::unique_ptr<Target>(size_t file, BlockPool* pool)>;

  void fill(std::span<const size_t> files, Writing writing, const Opener& open);
  void fill_without_tensors(const PlannedFile& file, Target& target);
  void check(const Chunk& chunk) const;
  void report(size_t file, const AnomalyLog& log);

  const Plan& plan_;
  const ConvertOptions& options_;
  Findings& findings_;
  Progress& progress_;
  std::optional<Engine> engine_;
  std::vector<std::atomic<bool>> reported_ = std::vector<std::atomic<bool>>(plan_.files.size());
  u64 bytes_written_ = 0;
};

}  // namespace unquant
