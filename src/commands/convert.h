// The `convert` command.
#pragma once

#include "adapter/apply.h"
#include "output/delivery.h"

namespace unquant {

struct ConvertReport : DeliveryReport {
  MergeReport merge;
};

/// Fills `report` as far as it gets, even if it then throws `Error`.
void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report);

}  // namespace unquant
