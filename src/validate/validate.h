// The `validate` command.
#pragma once

#include "model/output_types.h"
#include "stream/engine.h"

namespace unquant {

struct ValidateOptions {
  std::vector<Path> sources;
  ModelOptions model;
  TypeOptions types;  ///< With a type, `deep` also looks for what would overflow it.
  Resources resources;
  bool deep = false;
};

struct ValidateReport {
  u64 files = 0;
  u64 tensors = 0;
  u64 bytes = 0;
  std::optional<EngineReport> engine;
};

void validate(const ValidateOptions& options, Findings& findings, Progress& progress,
              ValidateReport& report);

}  // namespace unquant
