#include "model/pairing.h"

#include <algorithm>
#include <unordered_map>

namespace unquant {
namespace {

/// The sets of `model` to pair. Its accessories are left out if `other` is a single file.
std::vector<const ModelSet*> own_sets(const Model& model, const Model& other) {
  std::vector<const ModelSet*> sets;
  for (const ModelSet& set : model.sets) {
    const WeightSet& weights = *set.weights;
    if (!weights.stray && (!weights.accessory || other.checkpoint.is_folder || sets.empty()))
      sets.push_back(&set);
  }
  return sets;
}

}  // namespace

std::vector<TensorPair> pair_tensors(const Model& a, const Model& b) {
  const std::array sides{own_sets(a, b), own_sets(b, a)};
  const bool with_labels = sides[0].size() > 1 || sides[1].size() > 1;
  std::vector<TensorPair> pairs;
  std::unordered_map<std::string, size_t> places;
  for (size_t side = 0; side < sides.size(); ++side) {
    const auto& others = sides[1 - side];
    for (const ModelSet* set : sides[side]) {
      const auto other = std::ranges::find_if(others, [&](const ModelSet* each) {
        return !with_labels || each->weights->label() == set->weights->label();
      });
      for (const OutputTensor& tensor : set->tensors) {
        const auto [place, is_new] = places.try_emplace(
            with_labels ? set->weights->qualified(tensor.name) : tensor.name, pairs.size());
        if (is_new)
          pairs.push_back(
              {.name = place->first, .lacking = other == others.end() ? nullptr : *other});
        (side == 0 ? pairs[place->second].a : pairs[place->second].b) = &tensor;
      }
    }
  }
  return pairs;
}

}  // namespace unquant
