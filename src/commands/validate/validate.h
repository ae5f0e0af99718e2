// The `validate` command, and the checks that only it makes.
#pragma once

#include <optional>

#include "engine/engine.h"
#include "model/model.h"

namespace unquant {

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
    std::vector<Coverage> coverage{};  ///< Of each set that a schema has judged.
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

/// Streams all of a model's data, decoded, and reports what is wrong with the values.
EngineReport scan_data(const Model& model, const ValidateOptions& options, Findings& findings,
                       Progress& progress);

// The serving checks find what would go wrong when a quantized checkpoint is loaded as it is. None
// of that affects the dense weights, so only `validate` runs them.

/// Checks the config and the index against the tensors, without reading tensor data.
void check_serving(const ModelSet& set, Findings& findings);

/// Reads the set's activation scales, and reports those that a server cannot use.
void scan_activation_scales(const ModelSet& set, Findings& findings);

/// Checks that the model has a tokenizer, that the embedding has a row for each id, that generation
/// stops at the end token, and that the chat templates are whole.
void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, Findings& findings);

/// Runs the checks on a set's weights that only `validate --release` makes.
void check_release_weights(const ModelSet& set, Findings& findings);

/// Checks that the folder has the files that its loaders will ask for.
void check_release_files(const Model& model, Findings& findings);

}  // namespace unquant
