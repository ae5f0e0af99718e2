// The `validate` command, and the checks that only it makes.
#pragma once

#include <optional>

#include "base/patterns.h"
#include "engine/engine.h"
#include "formats/description.h"
#include "model/model.h"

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

/// Streams all of a model's data, decoded, and reports what is wrong with the values.
EngineReport scan_data(const Model& model, const ValidateOptions& options, Findings& findings,
                       Progress& progress);

// What would go wrong for those who load a quantized checkpoint as it is. None of it affects the
// dense weights, so only `validate` looks.

/// The modules that a config tells loaders to leave unquantized. Loaders match its entries in
/// different ways, and a module counts as exempt if any of those ways would.
class Exemptions {
 public:
  explicit Exemptions(const Description& about);

  bool covers(std::string_view module) const;

 private:
  class Patterns {
   public:
    void add(std::string_view text, bool is_expression);

    /// Call it after the last `add`.
    void finish() { index_ = PatternIndex(patterns_); }

    bool match(const std::string& module) const;

   private:
    std::vector<PatternIndex::Pattern> patterns_;    // Expressions, and substrings or globs.
    std::vector<std::optional<Regex>> expressions_;  // For each of those.
    PatternIndex index_;
  };

  Patterns as_written_;
  Patterns unwrapped_;
};

/// Holds the config and the index against the tensors. Reads no data.
void check_serving(const ModelSet& set, Findings& findings);

/// Reads the activation scales.
void scan_activation_scales(const ModelSet& set, Findings& findings);

// Whether a model has a tokenizer, and one whose ids it can embed.

/// `tokenizer` and `settings` are tokenizer.json and tokenizer_config.json, or null.
void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, const Json& tokenizer,
                     const Json& settings, Findings& findings);

// What only `validate --release` asks of a set's weights.

void check_release_weights(const ModelSet& set, Findings& findings);

// Whether a folder has the files that its loaders will ask for.

void check_release_files(const Model& model, Findings& findings);

}  // namespace unquant
