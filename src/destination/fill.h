// Producing the bytes of planned files: into the work folder, or against files that exist.
#pragma once

#include "destination/workplace.h"
#include "io/gathered_file.h"
#include "plan/shard_maker.h"
#include "stream/anomalies.h"
#include "stream/engine.h"

namespace unquant {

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
