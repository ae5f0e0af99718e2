// --like BASE: giving a fine-tune the names, the layout and the side files of its base.
#pragma once

#include "model/model.h"

namespace unquant {

/// The set of `base` whose layout `weights` takes; null if there is none.
const ModelSet* base_set_for(const WeightSet& weights, const Checkpoint& source, const Model& base);

/// Whether a fine-tune's config, if it has one, is that of the whole base.
bool has_type_of(const Config& own, const Config& base);

/// Gives `weights` the config that its output will have: its own, or else the base's. Throws
/// `Error` if the two are of different models.
void take_base_config(WeightSet& weights, const WeightSet& base, SideFiles& files);

/// Adds the base's side files that `files` lack.
void take_base_files(SideFiles& files, const SideFiles& base);

struct Following {
  /// Each names the output's tensor that it is about. --allow accepts those that are not `firm`,
  /// and the tensors are then as they should be.
  std::vector<Finding> findings;
  std::vector<std::string> from_base;
};

/// Makes `tensors` those of `base`, with the fine-tune's values, and edits the config to fit.
Following follow_layout(std::vector<OutputTensor>& tensors, WeightSet& weights,
                        const ModelSet& base, const Schema* schema, SideFiles& files,
                        const Policy& policy);

/// Like `follow_layout`, but only for the tensors that both have. The others stay as they are.
std::vector<Finding> follow_names(std::vector<OutputTensor>& tensors, const ModelSet& base);

}  // namespace unquant
