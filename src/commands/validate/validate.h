// The `validate` command, and the checks that only it makes.
#pragma once

#include <optional>

#include "base/patterns.h"
#include "engine/engine.h"
#include "formats/description.h"
#include "model/model.h"

namespace unquant {

/// Opens the reference of --against, and reports only the faults that would stop it converting.
std::unique_ptr<Model> open_reference(const Path& path, ModelLoader& loader, Findings& findings);

/// Reports the dense names and shapes in which `model` differs from `reference`.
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

/// The modules that a config tells loaders to leave unquantized. Loaders match its entries in
/// different ways, and a module counts as exempt if any of those ways would.
class Exemptions {
 public:
  explicit Exemptions(const Description& about);

  bool covers(std::string_view module) const;

  /// Whether every loader takes the module to be exempt: its whole name, or an expression, is
  /// listed.
  bool surely_covers(const std::string& module) const { return as_written_.match(module, true); }

 private:
  class Patterns {
   public:
    void add(std::string_view text, bool is_expression);

    /// Call it after the last `add`.
    void finish() { index_ = PatternIndex(patterns_); }

    bool match(const std::string& module, bool strictly = false) const;

   private:
    std::vector<PatternIndex::Pattern> patterns_;    // Expressions, and substrings or globs.
    std::vector<std::optional<Regex>> expressions_;  // Parallel to `patterns_`.
    PatternIndex index_;
  };

  Patterns as_written_;
  Patterns unwrapped_;
};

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
