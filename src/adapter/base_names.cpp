#include "adapter/base_names.h"

#include <algorithm>

#include "adapter/adapter.h"
#include "architecture/names.h"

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

/// An earlier transformers had in memory the names that today's renames as it loads them.
const WantedTensor* wanted_as(const ModelSet& set, const std::string& name) {
  if (!set.schema) return nullptr;
  const WantedTensor* wanted = set.schema->find(name);
  return wanted ? wanted : set.schema->plain_target_of(name);
}

}  // namespace

BaseNames::BaseNames(Model& model) {
  using enum BaseTensor::Fate;
  for (ModelSet& set : model.sets) {
    sets_.push_back(&set);
    for (OutputTensor& tensor : set.tensors) add({tensor.name, &set, &tensor, written});
    for (OutputTensor& tensor : set.left_out) add({tensor.name, &set, &tensor, unselected});
    for (const RefusedWeight& weight : set.refused_left_out)
      add({weight.name, &set, nullptr, unselected});
  }
}

BaseTensor& BaseNames::add(BaseTensor tensor) {
  BaseTensor& added = tensors_.emplace_back(std::move(tensor));
  by_bare_name_.emplace(bare_name(added.name), &added);
  const Schema* schema = added.set->schema.get();
  if (schema && !added.place) added.place = schema->place_of(added.name);
  if (!added.place) return added;
  for (const WantedTensor* target : schema->targets_of(*added.place)) {
    by_place_[target].push_back(&added);
    if (added.wanted() && bare_name(target->name) != bare_name(added.name))
      by_bare_name_.emplace(bare_name(target->name), &added);
  }
  return added;
}

std::vector<BaseTensor*> BaseNames::loaded_as(const std::string& name) const {
  std::vector<BaseTensor*> found;
  for (const ModelSet* set : sets_) {
    const auto stored = by_place_.find(wanted_as(*set, name));
    if (stored == by_place_.end()) continue;
    std::ranges::copy_if(stored->second, std::back_inserter(found), &BaseTensor::wanted);
  }
  return found;
}

BaseTensor* BaseNames::find(const std::string& name, const StoredTensor& wanted_by) {
  const std::vector<BaseTensor*> loaded = loaded_as(name);
  std::vector<BaseTensor*> fitting = loaded;
  for (auto [at, end] = by_bare_name_.equal_range(bare_name(name)); at != end; ++at) {
    // Where the class has a tensor of this name, no other that it loads is meant.
    const BaseTensor& tensor = *at->second;
    const bool is_other = tensor.wanted() && wanted_as(*tensor.set, name);
    if (!is_other && !is_in_other_tower(name, tensor)) fitting.push_back(at->second);
  }
  const auto is_exact = [&](BaseTensor* tensor) {
    return tensor->name == name || std::ranges::count(loaded, tensor) > 0;
  };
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
  refuse_tensor(wanted_by, "could be for any of {}; {}", first_few(names),
                fitting[0]->set == fitting[1]->set
                    ? "was the adapter trained on a part of this model?"
                    : "give only the set of weights that it was trained on as SOURCE");
}

BaseTensor& BaseNames::require(const std::string& name, const StoredTensor& wanted_by) {
  if (BaseTensor* found = find(name, wanted_by)) return *found;
  refuse_tensor(wanted_by, "has no place, since {}", reason_for_absence(name));
}

std::string BaseNames::reason_for_absence(const std::string& name) const {
  if (const auto made = find_rearranged(name)) {
    return fmt::format("transformers makes {} by rearranging {}; merge this adapter in peft",
                       quote(name), quote(made->sources.front()->name));
  }
  const std::string absent = fmt::format("the base has no {}", quote(name));
  for (const ModelSet* set : sets_) {
    if (set->weights->extent != WeightSet::Extent::whole)
      return absent + "; SOURCE is only one shard, so give its folder instead";
    if (wanted_as(*set, name))
      return fmt::format("{}, though a {} has one; merge this adapter in peft", absent,
                         set->schema->class_name);
    if (set->schema && !set->schema->is_complete)
      return fmt::format(
          "{}, and not all is known of how a {} renames what it loads; merge this adapter in peft",
          absent, set->schema->class_name);
  }
  return absent + "; was the adapter trained on another model, or with a head of its own?";
}

std::optional<Rearranged> BaseNames::find_rearranged(const std::string& name) const {
  for (const ModelSet* set : sets_) {
    const WantedTensor* wanted = wanted_as(*set, name);
    const auto stored = by_place_.find(wanted);
    if (stored == by_place_.end() || std::ranges::any_of(stored->second, &BaseTensor::wanted))
      continue;
    Rearranged made{set->schema.get(), wanted, stored->second.front()->place->converter,
                    stored->second};
    const bool is_stack = made.converter->does(ConversionStep::Action::stack);
    std::ranges::stable_sort(made.sources, {}, [&](const BaseTensor* source) {
      const u64 number = last_number(source->name);
      return is_stack ? std::pair(number, u64{source->place->source})
                      : std::pair(u64{source->place->source}, number);
    });
    return made;
  }
  return std::nullopt;
}

}  // namespace unquant
