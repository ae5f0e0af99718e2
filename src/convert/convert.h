// The `convert` command.
#pragma once

#include "adapter/apply.h"
#include "destination/delivery.h"

namespace unquant {

struct ConvertReport : DeliveryReport {
  struct File {
    std::string name;
    u64 bytes;
    u64 tensors;
    bool is_shard;
  };

  bool planned = false;  ///< The rest means something only if so.
  PlanSummary summary;
  MergeReport merge;
  std::vector<File> files;
};

/// Fills `report` as far as it gets, even if it then throws `Error`.
void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report);

}  // namespace unquant
