// The `convert` command.
#pragma once

#include "convert/plan.h"
#include "stream/engine.h"

namespace unquant {

struct ConvertReport {
  struct File {
    std::string name;
    u64 bytes;
    u64 tensors;
    bool is_shard;
  };

  bool planned = false;  ///< The rest means something only if so.
  PlanSummary summary;
  std::vector<File> files;
  std::vector<std::string> left_behind;
  u64 bytes_needed = 0;  ///< By this run.
  std::optional<u64> bytes_free;

  bool published = false;     ///< DEST holds the checkpoint.
  bool already_done = false;  ///< And did before this run.
  u64 shards_total = 0;
  u64 shards_reused = 0;
  u64 shards_missing = 0;
  u64 bytes_written = 0;
  std::optional<EngineReport> engine;
};

/// Fills `report` as far as it gets, even if it then throws `Error`.
void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report);

}  // namespace unquant
