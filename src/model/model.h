// A checkpoint seen as dense tensors.
#pragma once

#include <deque>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "formats/recognize.h"
#include "model/selection.h"

namespace unquant {

struct ModelOptions {
  SourceOptions source;
  FormatOptions formats;
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

/// One weight set, recognised and selected.
struct ModelSet {
  const WeightSet* weights = nullptr;
  std::unique_ptr<const Description> description;
  std::vector<OutputTensor> tensors;
  std::vector<RefusedWeight> refused;
  std::vector<const StoredTensor*> dropped;
  u64 unselected = 0;

  // These hold for the whole set, so that selecting a tensor never changes its type.
  bool quantized = false;
  bool prefers_f16 = false;
  bool self_describing = false;
};

struct Model {
  Checkpoint checkpoint;
  std::vector<ModelSet> sets;
};

/// Opens one or more sources with the same options.
class ModelLoader {
 public:
  ModelLoader(const ModelOptions& options, Findings& findings);

  std::unique_ptr<Model> load(const Path& source);

  /// Call it after the last `load`: reports the globs and pairs that never matched.
  void finish();

 private:
  ModelSet load_set(const WeightSet& weights);
  void pass_on(Finding finding, const WeightSet& weights);

  ModelOptions options_;
  Findings& findings_;
  Selection selection_;
  std::vector<bool> pair_used_;
  bool saw_everything_ = true;
};

}  // namespace unquant
