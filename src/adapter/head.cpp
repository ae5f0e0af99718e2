#include "adapter/head.h"

#include <algorithm>

#include "schema/table.h"

namespace unquant {
namespace {

/// The number of labels that a saved tensor has, if its length depends on that alone.
std::optional<u64> label_count(const Schema& schema, const SavedTensor& saved) {
  const WantedTensor* wanted = schema.target_of(saved.name);
  if (!wanted || !wanted->shape || wanted->shape->empty() || saved.stored->rank() == 0)
    return std::nullopt;
  const auto settings = schema.settings(wanted->shape->front().causes);
  if (settings.size() != 1 || !contains(settings.front()->key, "label")) return std::nullopt;
  return saved.stored->shape.front();
}

/// The names that transformers gives to labels that have none.
std::string with_labels(const Json& config, u64 count) {
  std::vector<std::string> by_number;
  std::vector<std::string> by_name;
  for (u64 i = 0; i < count; ++i) {
    by_number.push_back(fmt::format(R"("{0}": "LABEL_{0}")", i));
    by_name.push_back(fmt::format(R"("LABEL_{0}": {0})", i));
  }
  const Json half =
      Json::parse(config.with("id2label", fmt::format("{{{}}}", join(by_number))), {});
  return half.with("label2id", fmt::format("{{{}}}", join(by_name)));
}

std::string_view trained_class(const Adapter& adapter, const ModelSet& set) {
  const AdapterSettings& settings = adapter.settings;
  const std::string_view by_task =
      model_class_for(settings.auto_class, set.description->model_type);
  if (!by_task.empty()) return by_task;
  return schema_row("model", settings.base_class).is_null() ? set.schema->class_name
                                                            : settings.base_class;
}

bool has_shape(const WantedTensor* wanted, const Shape& shape) {
  return wanted &&
         (!wanted->shape || std::ranges::equal(*wanted->shape, shape, [](auto& axis, u64 length) {
           return axis.length.value_or(length) == length;
         }));
}

}  // namespace

bool fit_new_head(const Adapter& adapter, ModelSet& set, ModelLoader& loader, SideFiles& files) {
  const Path name = set.weights->folder / "config.json";
  const auto dense = std::ranges::find_if(set.tensors.rbegin(), set.tensors.rend(), [](auto& each) {
    return !each.quantized() && holds_floats(each);
  });
  if (!set.coverage || adapter.saved.empty() || dense == set.tensors.rend()) return false;
  const auto schema_of = [&](const Json& config) {
    return Schema::of(config, set.weights->tensors.size());
  };

  // The adapter's folder may have brought the names of its labels.
  const Json before = files.has(name) ? files.json(name) : set.weights->config.model;
  if (!before.is_object()) return false;
  const std::string_view class_name = trained_class(adapter, set);
  Json config =
      class_name == set.schema->class_name
          ? before
          : Json::parse(before.with("architectures", fmt::format(R"(["{}"])", class_name)), {});
  auto schema = schema_of(config);
  for (const SavedTensor& saved : adapter.saved) {
    const auto count = schema ? label_count(*schema, saved) : std::nullopt;
    // A header may state a length for a tensor that has no values.
    if (!count || *count == config["id2label"].members().size() || saved.stored->elements() == 0)
      continue;
    config = Json::parse(with_labels(config, *count), {});
    schema = schema_of(config);
  }
  if (!schema) return false;

  std::vector<const SavedTensor*> head;
  for (const SavedTensor& saved : adapter.saved) {
    const Shape& shape = saved.stored->shape;
    const WantedTensor* wanted = schema->target_of(saved.name);
    if (has_shape(wanted, shape) && !has_shape(set.schema->target_of(saved.name), shape) &&
        std::ranges::count(head, saved.name, &SavedTensor::name) == 0)
      head.push_back(&saved);
  }
  if (head.empty()) return false;

  // The new head takes the type of the base's other tensors, and the old one is of no more use.
  const auto sibling = std::make_shared<const OutputTensor>(*dense);
  const auto is_old = [&](const OutputTensor& tensor) {
    const WantedTensor* wanted = schema->target_of(tensor.name);
    if (!wanted) return set.schema->target_of(tensor.name) && schema->is_complete;
    return std::ranges::any_of(
        head, [&](auto* saved) { return schema->target_of(saved->name) == wanted; });
  };
  std::erase_if(set.tensors, is_old);
  std::erase_if(set.left_out, is_old);
  for (const SavedTensor* saved : head) {
    OutputTensor tensor(saved->name, saved->stored->shape, plain_recipe(*saved->stored));
    tensor.replaced = sibling;
    loader.add_tensor(set, std::move(tensor));
  }
  if (files.has(name)) files.set_text(name, std::string(config.source()));
  set.schema = std::move(schema);
  return true;
}

}  // namespace unquant
