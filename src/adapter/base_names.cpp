#include "adapter/base_names.h"

#include <algorithm>

namespace unquant {
namespace {

std::string bare_name(std::string_view name) {
  std::string bare;
  for (const std::string_view component : split(name, '.')) {
    if (is_one_of(component,
                  {"model", "language_model", "vision_model", "text_model", "transformer"}))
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
  for (auto [at, end] = by_bare_name_.equal_range(bare_name(name)); at != end; ++at)
    fitting.push_back(at->second);
  const auto is_exact = [&](const BaseTensor* tensor) { return tensor->name == name; };
  if (std::ranges::any_of(fitting, is_exact)) std::erase_if(fitting, std::not_fn(is_exact));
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
