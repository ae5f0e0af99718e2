// A checkpoint seen as dense tensors, and the type that each of them gets.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "formats/recognize.h"
#include "model/conformance.h"
#include "model/dimensions.h"
#include "model/selection.h"
#include "tensor/constant.h"

namespace unquant {

struct ModelOptions {
  SourceOptions source;
  FormatOptions formats;
  std::vector<RenameRule> renames;
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

/// Every KEY=VALUE that --assume takes.
const Names& known_assumptions();

/// Whether a set is a model of the checkpoint, and neither an accessory nor a stray file.
inline bool is_main_set(const WeightSet& set) { return !set.stray && !set.accessory; }

/// One weight set: recognised, renamed, unwrapped, fused, laid out like its base, checked and
/// selected, in that order.
struct ModelSet {
  const WeightSet* weights = nullptr;
  std::unique_ptr<const Description> description;
  /// Null if its class is unknown. An adapter may change it.
  std::shared_ptr<const Schema> schema;
  std::vector<OutputTensor> tensors;
  std::vector<RefusedWeight> refused;
  std::vector<const StoredTensor*> dropped;
  u64 unselected = 0;

  // What the selection took out of `tensors` and `refused`. An adapter may still name these.
  std::vector<OutputTensor> left_out;
  std::vector<RefusedWeight> refused_left_out;

  // These hold for the whole set, whatever is selected.
  bool quantized = false;
  bool prefers_f16 = false;
  bool self_describing = false;
  bool had_split_experts = false;  ///< As stored, under names that its architecture does not load.
  Embeddings embeddings;
  std::vector<std::unique_ptr<const Constant>> constants;  ///< Parts of some of the tensors.
  std::optional<Coverage> coverage;  ///< Nothing unless a schema has judged the set.

  const ModelSet* base = nullptr;      ///< The set of --like whose layout it has.
  std::vector<std::string> from_base;  ///< The tensors that are copies of that set's.
};

struct Model {
  Checkpoint checkpoint;
  std::vector<ModelSet> sets;
  std::unique_ptr<const Model> base;  ///< That of --like.
};

/// Opens one or more sources with the same options.
class ModelLoader {
 public:
  explicit ModelLoader(const ModelOptions& options);

  /// With a `namesake`, the tensors that it has too get its names and its layout of experts.
  std::unique_ptr<Model> load(const Path& source, Findings& findings,
                              const Model* namesake = nullptr);

  /// Like `load`, for a model that others are compared with. Its tensors are not renamed.
  std::unique_ptr<Model> load_reference(const Path& source, Findings& findings);

  bool selects(const WeightSet& weights, const std::string& name);

  /// Adds a tensor to the set, or to what it leaves out. Returns whether it is selected.
  bool add_tensor(ModelSet& set, OutputTensor tensor);

  /// Call it after the last `load`: reports the globs, rules and pairs that never matched.
  void finish(Findings& findings) const;

 private:
  /// How a source is to be read.
  struct Role {
    Renamer& renamer;
    bool may_unwrap;
    bool is_first;  ///< --like and --state-dict are only for the first source.
    const Model* namesake = nullptr;
  };

  std::unique_ptr<Model> load_as(const Role& role, const Path& source, Findings& findings);
  std::unique_ptr<const Model> load_base(Findings& findings) const;
  ModelSet load_set(Model& model, WeightSet& weights, const Role& role, Findings& findings);
  void follow_base(Recognition& found, ModelSet& set, WeightSet& weights, SideFiles& files,
                   Findings& findings);
  void add_rest_of_base(Model& model, Findings& findings);
  void check_head(const Checkpoint& checkpoint, const ModelSet& set, Findings& findings) const;
  void note_used_pairs(const WeightSet& weights);

  ModelOptions options_;
  Renamer renamer_;
  Selection selection_;
  std::vector<bool> pair_used_;
  bool saw_everything_ = true;
};

struct TypeOptions {
  std::optional<DType> dtype;  ///< Nothing stands for `auto`.
  bool cast_all = false;
  std::vector<std::string> keep;
};

class OutputTypes {
 public:
  explicit OutputTypes(const TypeOptions& options) : options_(options), keep_(options.keep) {}

  /// The type of the set's decoded tensors.
  DType decoded_type(const ModelSet& set) const;

  /// One type for each of the set's tensors.
  std::vector<DType> of(const ModelSet& set);

  void report_unused(Findings& findings) const {
    keep_.report_unused("--keep", Code::unused_glob, findings);
  }

 private:
  const TypeOptions& options_;
  Globs keep_;
};

inline u64 dense_bytes(const OutputTensor& tensor, DType dtype) {
  return tensor.units() * dtype_width(dtype);
}

}  // namespace unquant
