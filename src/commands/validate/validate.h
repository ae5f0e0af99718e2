// The `validate` command.
#pragma once

#include "engine/engine.h"
#include "model/model.h"
#include "model/output_types.h"

namespace unquant {

// validate --against

/// Opens the reference. Only what would keep it from converting is passed on to `findings`.
std::unique_ptr<Model> open_reference(const Path& path, ModelLoader& loader, Findings& findings);

/// Compares dense names and shapes.
void check_against(const Model& model, const Model& reference, Findings& findings);

struct ValidateOptions {
  std::vector<Path> sources;
  ModelOptions model;
  TypeOptions types;  ///< With a type, `deep` also looks for what would overflow it.
  Resources resources;
  bool deep = false;
  bool release = false;
  std::optional<Path> reference;
};

struct ValidateReport {
  struct Verdict {
    std::string source;
    bool ok = false;
    u64 errors = 0;
    u64 warnings = 0;
  };

  std::vector<Verdict> verdicts;
  u64 files = 0;
  u64 tensors = 0;
  u64 bytes = 0;
  std::optional<EngineReport> engine;

  /// Freeing a large model takes a tenth of the run, which a caller that is about to exit can save.
  std::unique_ptr<Model> last_model;
};

void validate(const ValidateOptions& options, Findings& findings, Progress& progress,
              ValidateReport& report);

}  // namespace unquant
