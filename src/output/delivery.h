// Getting a plan's files into DEST: observe it, decide on one step, perform that, and again.
#pragma once

#include "engine/engine.h"
#include "output/fill.h"
#include "output/plan.h"

namespace unquant {

struct DeliveryReport {
  struct File {
    std::string name;
    u64 bytes;
    u64 tensors;
    bool is_shard;
  };

  bool planned = false;  ///< The rest means something only if so.
  PlanSummary summary;
  std::vector<File> files;

  u64 bytes_needed = 0;  ///< By this run.
  std::optional<u64> bytes_free;

  bool published = false;     ///< DEST holds the checkpoint.
  bool already_done = false;  ///< And did before this run.
  u64 shards_total = 0;
  u64 shards_reused = 0;
  u64 shards_missing = 0;
  u64 bytes_written = 0;
  std::optional<EngineReport> engine;
  Tallies tallies;
  std::vector<std::string> unchecked;  ///< Files of the Hub that were not held to their hashes.
};

/// Writes what is missing, and publishes if nothing else is. A dry run stops before the first step
/// that would change anything. Fills `report` as far as it gets, even if it then throws `Error`.
///
/// If `findings` already fail the run, it only throws if DEST may not be written, since the user is
/// still owed that more serious fault.
void deliver(Plan& plan, const DeliveryOptions& options, Findings& findings, Progress& progress,
             DeliveryReport& report);

}  // namespace unquant
