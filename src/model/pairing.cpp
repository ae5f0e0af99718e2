#include "model/pairing.h"

#include <algorithm>
#include <unordered_map>

#include "architecture/names.h"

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

/// The name that a tensor has in memory, by the class of either side. If the sides are of different
/// types, one may be the text model of the other, so their wrappers do not count.
std::optional<std::string> loaded_name(const TensorPair& pair) {
  if (!pair.lacking || (pair.a && pair.b)) return std::nullopt;
  const auto& schema = pair.holding->schema ? pair.holding->schema : pair.lacking->schema;
  const std::string& stored = (pair.a ? pair.a : pair.b)->name;
  const auto place = schema ? schema->place_of(stored) : std::nullopt;
  if (!place) return std::nullopt;
  std::string name = schema->tensors[place->tensor].name;
  // A converter makes one tensor of several, so only a part of the same kind and number is equal.
  if (place->converter) name += fmt::format(".{}.{}", place->source, last_number(stored));
  const auto class_of = [&](const ModelSet* set) {
    return (set->schema ? set->schema : schema)->class_name;
  };
  const ModelSet* first = pair.a ? pair.holding : pair.lacking;
  return first->weights->qualified(
      class_of(pair.holding) == class_of(pair.lacking) ? name : bare_name(name));
}

void join_renamed(std::vector<TensorPair>& pairs) {
  std::unordered_map<std::string, std::array<std::vector<TensorPair*>, 2>> alike;
  for (TensorPair& pair : pairs) {
    if (auto name = loaded_name(pair)) alike[std::move(*name)][pair.a ? 0 : 1].push_back(&pair);
  }
  for (const auto& [name, sides] : alike) {
    if (sides[0].size() == 1 && sides[1].size() == 1)
      sides[0][0]->b = std::exchange(sides[1][0]->b, nullptr);
  }
  std::erase_if(pairs, [](const TensorPair& pair) { return !pair.a && !pair.b; });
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
          pairs.push_back({.name = place->first,
                           .holding = set,
                           .lacking = other == others.end() ? nullptr : *other});
        (side == 0 ? pairs[place->second].a : pairs[place->second].b) = &tensor;
      }
    }
  }
  join_renamed(pairs);
  return pairs;
}

}  // namespace unquant
