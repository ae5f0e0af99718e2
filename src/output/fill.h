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
#include "output/work_folder.h"
#include "storage/output_file.h"

namespace unquant {

/// How a plan is written. Nothing here changes an output byte.
struct DeliveryOptions {
  Resources resources;
  IoMethod io = IoMethod::automatic;
  OnOverflow on_overflow = OnOverflow::error;
  std::optional<Share> share{};
  bool overwrite = false;
  bool sync = true;
  bool dry_run = false;
};

/// What encoding did to each weight of the shards that a run has finished.
using Tallies = std::map<const Encoding*, encode::Tally>;

/// The paths of the Hub's files that these shards are made from, and that have not been checked.
std::vector<std::string> unchecked_sources(const Plan& plan, std::span<const size_t> shards);

/// The tags of the checks that a run with these options relaxes.
Tags relaxed_checks(const DeliveryOptions& options, const Policy& policy);

class Filler {
 public:
  Filler(const Plan& plan, const DeliveryOptions& options, Findings& findings, Progress& progress)
      : plan_(plan), options_(options), findings_(findings), progress_(progress) {}

  /// Writes and commits `files`, which are positions in the plan. What is unfinished when it throws
  /// is removed.
  void write(std::span<const size_t> files, const Workplace& work);

  /// Whether DEST holds exactly these files. Nothing if it changed meanwhile.
  std::optional<bool> matches_destination(std::span<const size_t> files);

  u64 bytes_written() const { return bytes_written_; }
  const Tallies& tallies() const { return tallies_; }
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
  void report(size_t file, const AnomalyLog& log, const Tallies& tallies);

  const Plan& plan_;
  const DeliveryOptions& options_;
  Findings& findings_;
  Progress& progress_;
  std::optional<Engine> engine_;
  std::mutex mutex_;  // Guards the next two.
  std::set<size_t> reported_;
  Tallies tallies_;
  bool warned_of_rounding_ = false;
  u64 bytes_written_ = 0;
};

}  // namespace unquant
