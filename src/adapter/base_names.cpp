#include "adapter/base_names.h"

#include <algorithm>

namespace unquant {
namespace {

enum class Tower : u8 { unstated, text, vision };

Tower tower_named_in(std::string_view text) {
  if (contains(text, "vision_model")) return Tower::vision;
  return contains_any(text, {"text_model", "language_model"}) ? Tower::text : Tower::unstated;
}

/// The two towers of a model such as CLIP have layers of the same names, and may be equally wide.
bool is_in_other_tower(std::string_view name, const BaseTensor& tensor) {
  Tower own = tower_named_in(tensor.name);
  if (own == Tower::unstated) own = tower_named_in(tensor.set->description->model_type);
  const Tower wanted = tower_named_in(name);
  return own != Tower::unstated && wanted != Tower::unstated && own != wanted;
}

std::string bare_name(std::string_view name) {
  std::string bare;
  for (const std::string_view component : split(name, '.')) {
    if (is_one_of(component, {"model", "language_model", "vision_model", "text_model",
                              "transformer", "backbone", "diffusion_model"}))
      continue;
    bare.append(component == "block_sparse_moe" ? "mlp" : component).append(".");
  }
  return bare;
}

}  // namespace

BaseNames::BaseNames(Model& model) {
  using enum BaseTensor::Fate;
  for (ModelSet& set : model.sets) {
    for (OutputTensor& tensor : set.tensors) add({tensor.name, &set, &tensor, written});
    for (OutputTensor& tensor : set.left_out) add({tensor.name, &set, &tensor, unselected});
    for (const RefusedWeight& weight : set.refused_left_out)
      add({weight.name, &set, nullptr, unselected});
    is_one_shard_ |= set.weights->extent != WeightSet::Extent::whole;
  }
}

void BaseNames::add(BaseTensor tensor) {
  BaseTensor& added = tensors_.emplace_back(std::move(tensor));
  by_bare_name_.emplace(bare_name(added.name), &added);
}

BaseTensor* BaseNames::find(const std::string& name, const StoredTensor& wanted_by) {
  std::vector<BaseTensor*> fitting;
  for (auto [at, end] = by_bare_name_.equal_range(bare_name(name)); at != end; ++at) {
    if (!is_in_other_tower(name, *at->second)) fitting.push_back(at->second);
  }
  const auto is_exact = [&](const BaseTensor* tensor) { return tensor->name == name; };
  if (std::ranges::any_of(fitting, is_exact)) std::erase_if(fitting, std::not_fn(is_exact));
  const auto is_accessory = [](const BaseTensor* tensor) {
    return tensor->set->weights->accessory;
  };
  if (!std::ranges::all_of(fitting, is_accessory)) std::erase_if(fitting, is_accessory);
  if (fitting.size() <= 1) return fitting.empty() ? nullptr : fitting.front();

  std::vector<std::string> names;
  names.reserve(fitting.size());
  for (const BaseTensor* tensor : fitting)
    names.push_back(quote(tensor->set->weights->qualified(tensor->name)));
  std::ranges::sort(names);
  fail(Code::bad_adapter, wanted_by.location(), "{} could be for any of {}; {}",
       quote(wanted_by.name), first_few(names),
       fitting[0]->set == fitting[1]->set
           ? "was the adapter trained on a part of this model?"
           : "give only the set of weights that it was trained on as SOURCE");
}

BaseTensor& BaseNames::require(const std::string& name, const StoredTensor& wanted_by) {
  if (BaseTensor* found = find(name, wanted_by)) return *found;
  fail(Code::bad_adapter, wanted_by.location(), "{} has no place, since the base has no {}; {}",
       quote(wanted_by.name), quote(name),
       is_one_shard_ ? "SOURCE is only one shard, so give its folder instead"
                     : "was the adapter trained on another model, or with a head of its own?");
}

}  // namespace unquant
