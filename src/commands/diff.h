// The `diff` command.
#pragma once

#include "engine/engine.h"
#include "kernels/comparison.h"
#include "model/model.h"

namespace unquant {

struct DiffOptions {
  Path a;
  Path b;
  ModelOptions model;
  Resources resources;
  Tolerance tolerance;
};

struct DiffReport {
  struct Compared {
    std::string name;
    u64 elements = 0;
    Distance distance;
  };
  struct Mismatch {
    std::string name;
    std::string a;  ///< Type and shape.
    std::string b;
  };

  bool compared = false;
  std::vector<std::string> only_in_a;
  std::vector<std::string> only_in_b;
  std::vector<Mismatch> mismatched;
  std::vector<Compared> tensors;  ///< Worst first.
  std::optional<EngineReport> engine;
};

void diff(const DiffOptions& options, Findings& findings, Progress& progress, DiffReport& report);

}  // namespace unquant
