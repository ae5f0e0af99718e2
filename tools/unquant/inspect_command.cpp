#include "commands.h"
#include "commands/inspect.h"
#include "terminal.h"

#include "storage/files.h"

namespace unquant::cli {
namespace {

std::string file_name(const Input& file) { return Path(file.path()).filename().string(); }

std::string bits_text(const Totals& totals) {
  return totals.parameters == 0 ? "" : fmt::format("{:.2f}", totals.bits_per_weight());
}

std::string formats_table(const InspectedSet& inspected) {
  Table table("lrrrrr");
  table.add({"FORMAT", "TENSORS", "PARAMETERS", "BITS", "STORED",
             fmt::format("DENSE ({})", dtype_name(inspected.decoded_type))});
  const auto add = [&](const std::string& name, const Totals& totals) {
    table.add({name, with_commas(totals.tensors), human_count(totals.parameters), bits_text(totals),
               human_bytes(totals.stored_bytes), human_bytes(totals.dense_bytes)});
  };
  for (const auto& [format, totals] : inspected.formats) add(format, totals);
  add("total", inspected.totals);
  return table.text();
}

std::string overview(const InspectedSet& inspected, const Path& root, bool verbose) {
  const WeightSet& weights = *inspected.set->weights;
  std::vector<std::string> names;
  u64 bytes = 0;
  for (const Shard& shard : weights.shards) {
    names.push_back(file_name(*shard.file));
    bytes += shard.file->size();
  }
  Table table("ll");
  if (weights.container->is_self_contained) {
    table.add({"checkpoint", weights.shards.front().file->path()});
    const std::string& architecture = weights.keys.architecture;
    table.add({"architecture", architecture.empty() ? "not stated" : architecture});
    if (weights.has_original) table.add({"like", tidy(root).string()});
  } else {
    table.add(
        {"checkpoint", tidy(weights.own_name.empty() ? root / weights.folder
                                                     : root / weights.folder / weights.own_name)
                               .string() +
                           (weights.variant.empty() ? "" : ", variant " + weights.variant)});
  }
  if (const auto type = weights.config.model["model_type"].string(); !type.empty())
    table.add({"model type", std::string(type)});
  table.add({"shards", first_few(names, verbose ? SIZE_MAX : 2)});
  if (!weights.shards.empty()) {
    const Header& first = weights.shards.front().header;
    if (!first.state_dict.empty()) table.add({"state dict", first.state_dict});
    if (!first.skipped.empty())
      table.add({"skipped", first_few(first.skipped, verbose ? SIZE_MAX : 8)});
  }
  table.add({"stored",
             fmt::format("{} in {}", count_of(weights.own_count, "tensor"), human_bytes(bytes))});
  constexpr size_t longest = 72;
  const char* label = "metadata";
  constexpr size_t most_keys = 16;
  const Metadata metadata = weights.metadata();
  size_t shown = 0;
  for (const auto& [key, value] : metadata) {
    if (!verbose && shown++ == most_keys) {
      table.add({"", fmt::format("and {} more, which -v lists", metadata.size() - most_keys)});
      break;
    }
    const bool cut = !verbose && value.size() > longest;
    table.add({std::exchange(label, ""),
               fmt::format("{}: {}", key, cut ? value.substr(0, longest) + "..." : value)});
  }
  return table.text();
}

std::string folded_table(const InspectedSet& inspected, bool verbose) {
  const ModelSet& set = *inspected.set;
  std::vector<Foldable> items;
  items.reserve(set.tensors.size() + set.refused.size());
  for (const OutputTensor& tensor : set.tensors) {
    items.push_back({tensor.name, shape_text(tensor.shape) + tensor.main_recipe().format +
                                      tensor.first_codes().type_text()});
  }
  for (const RefusedWeight& weight : set.refused)
    items.push_back({weight.name, "[]" + weight.parts.front()->type_text()});
  const std::vector<Fold> folds = fold_names(items);
  const size_t shown = verbose ? folds.size() : std::min<size_t>(folds.size(), 100);
  Table table("lrll");
  table.add({"DENSE TENSOR", "COUNT", "SHAPE", "FORMAT"});
  for (const Fold& fold : std::span(folds).first(shown)) {
    const OutputTensor* tensor =
        fold.first < set.tensors.size() ? &set.tensors[fold.first] : nullptr;
    table.add({fold.name, with_commas(fold.count), tensor ? shape_text(tensor->shape) : "?",
               tensor ? format_of(*tensor) : "undecodable"});
  }
  if (shown < folds.size())
    table.add({fmt::format("... and {} more (-v lists all)", with_commas(folds.size() - shown))});
  return table.text();
}

std::string tensors_table(const ModelSet& set) {
  Table table("llllrr");
  table.add({"STORED TENSOR", "DTYPE", "SHAPE", "FILE", "OFFSET", "BYTES"});
  for (const StoredTensor* tensor : stored_tensors(set)) {
    table.add({tensor->name, std::string(tensor->type_name()), shape_text(tensor->value_shape()),
               file_name(*tensor->file), std::to_string(tensor->offset),
               std::to_string(tensor->bytes)});
  }
  return table.text();
}

std::string modules_table(const InspectedSet& inspected) {
  Table table("llrrl");
  table.add({"DENSE TENSOR AND ITS PARTS", "TYPE", "STORED", "DENSE", "FORMAT, FILE"});
  const auto add_parts = [&](const std::vector<const StoredTensor*>& parts) {
    for (const StoredTensor* part : parts) {
      table.add({"  " + part->name, part->type_text(), human_bytes(part->bytes), "",
                 file_name(*part->file)});
    }
  };
  for (size_t i = 0; i < inspected.types.size(); ++i) {
    const OutputTensor& tensor = inspected.set->tensors[i];
    const bool quantized = tensor.quantized();
    table.add(
        {tensor.name,
         fmt::format("{} {}", dtype_name(inspected.types[i]), shape_text(tensor.shape)),
         human_bytes(tensor.stored_bytes()), human_bytes(dense_bytes(tensor, inspected.types[i])),
         quantized
             ? tensor.main_recipe().format
             : fmt::format("{}, {}", format_of(tensor), file_name(*tensor.first_codes().file))});
    if (quantized) add_parts(tensor.parts());
  }
  for (const RefusedWeight& tensor : inspected.set->refused) {
    table.add({tensor.name, "?", human_bytes(tensor.stored_bytes()), "", "undecodable"});
    add_parts(tensor.parts);
  }
  return table.text();
}

void write_totals(JsonWriter& json, const Totals& totals) {
  json.field("tensor_count", totals.tensors);
  json.field("parameters", totals.parameters);
  json.field("bits_per_weight", totals.bits_per_weight());
  json.field("stored_bytes", totals.stored_bytes);
  json.field("dense_bytes", totals.dense_bytes);
}

void write_modules(JsonWriter& json, const InspectedSet& inspected) {
  const auto write_parts = [&](const auto& tensor, const std::vector<const StoredTensor*>& parts) {
    json.field("name", tensor.name);
    json.field("stored_bytes", tensor.stored_bytes());
    json.key("parts").objects(parts, [&](const StoredTensor* part) {
      json.field("name", part->name);
      json.field("file", part->file->path());
    });
  };
  size_t position = 0;
  json.key("modules").objects(inspected.set->tensors, [&](const OutputTensor& tensor) {
    const DType type = inspected.types[position++];
    write_parts(tensor, tensor.parts());
    json.field("format", format_of(tensor));
    json.field("dtype", dtype_name(type));
    json.field("shape", tensor.shape);
    json.field("dense_bytes", dense_bytes(tensor, type));
  });
  json.key("undecodable").objects(inspected.set->refused, [&](const RefusedWeight& weight) {
    write_parts(weight, weight.parts);
  });
}

void write_set(JsonWriter& json, const InspectedSet& inspected) {
  const WeightSet& weights = *inspected.set->weights;
  json.field("folder", weights.folder.string());
  json.field("variant", weights.variant);
  if (weights.container->is_self_contained) json.field("architecture", weights.keys.architecture);
  if (!weights.shards.empty() && !weights.shards.front().header.state_dict.empty()) {
    json.field("state_dict", weights.shards.front().header.state_dict);
    json.field("skipped", weights.shards.front().header.skipped);
  }
  json.field("dtype", dtype_name(inspected.decoded_type));
  write_totals(json, inspected.totals);
  json.key("metadata").object([&] {
    for (const auto& [key, value] : weights.metadata()) json.field(key, value);
  });
  json.key("shards").objects(weights.shards, [&](const Shard& shard) {
    json.field("file", shard.file->path());
    json.field("bytes", shard.file->size());
    json.field("tensor_count", shard.header.tensors.size());
  });
  json.key("formats").objects(inspected.formats, [&](const auto& entry) {
    json.field("format", entry.first);
    write_totals(json, entry.second);
  });
  json.key("tensors").objects(stored_tensors(*inspected.set), [&](const StoredTensor* tensor) {
    json.field("name", tensor->name);
    json.field("dtype", tensor->type_name());
    json.field("shape", tensor->value_shape());
    json.field("file", tensor->file->path());
    json.field("offset", tensor->offset);
    json.field("bytes", tensor->bytes);
  });
  write_modules(json, inspected);
}

class InspectRun final : public CommandRun {
 public:
  using CommandRun::CommandRun;

  void run(Progress& /*progress*/) override {
    report_ =
        inspect({settings_.paths[0], settings_.options.model, settings_.options.types}, findings_);
  }

  std::string report(double /*seconds*/) const override {
    std::vector<std::string> sections;
    for (const InspectedSet& inspected : report_.sets) {
      if (findings_.failed() && inspected.totals.tensors == 0) continue;
      sections.push_back(overview(inspected, report_.model->checkpoint.root, settings_.verbose));
      sections.push_back(formats_table(inspected));
      if (settings_.list_tensors) sections.push_back(tensors_table(*inspected.set));
      if (settings_.list_modules) sections.push_back(modules_table(inspected));
      if (!settings_.list_tensors && !settings_.list_modules)
        sections.push_back(folded_table(inspected, settings_.verbose));
    }
    return join(sections, "\n");
  }

  void write_json(JsonWriter& json) const override {
    json.key("sets").objects(report_.sets,
                             [&](const InspectedSet& inspected) { write_set(json, inspected); });
  }

 private:
  InspectReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_inspect_run(const Settings& settings, Findings& findings) {
  return std::make_unique<InspectRun>(settings, findings);
}

}  // namespace unquant::cli
