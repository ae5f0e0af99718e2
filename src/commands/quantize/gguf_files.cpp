// Laying a GGUF output out in one file, or in parts.
#include "commands/quantize/gguf_tensors.h"
#include "formats/gguf/fine_tune.h"
#include "formats/gguf/original.h"

namespace unquant::encode {
namespace {

using GgufPart = std::span<const GgufTensor>;

std::vector<GgufPart> split_into_parts(GgufPart tensors, u64 most_bytes) {
  std::vector<GgufPart> parts;
  size_t first = 0;
  u64 bytes = 0;
  for (size_t i = 0; i < tensors.size(); bytes += tensors[i++].entry->bytes) {
    if (i == first || bytes + tensors[i].entry->bytes <= most_bytes) continue;
    parts.push_back(tensors.subspan(first, i - first));
    first = i;
    bytes = 0;
  }
  parts.push_back(tensors.subspan(first));
  return parts;
}

PlannedFile plan_part(std::string name, GgufPart tensors, const GgufKeys& keys, u64 alignment,
                      SelfContained& contents) {
  std::vector<const StoredTensor*> entries;
  entries.reserve(tensors.size());
  for (const GgufTensor& tensor : tensors) entries.push_back(tensor.entry);
  PlannedFile file;
  file.name = std::move(name);
  file.text = keys.header(entries, alignment);
  if (file.text.size() > max_header_bytes) {
    fail(Code::limit_exceeded, {file.name.string()},
         "its header would be over the limit of {} bytes", with_commas(max_header_bytes));
  }
  file.size = file.text.size();
  const auto append = [&](const View& view) {
    file.tensors.push_back(view);
    file.offsets.push_back(std::exchange(file.size, file.size + view.bytes()));
  };
  for (const GgufTensor& tensor : tensors) {
    append(tensor.view);
    const u64 bytes = round_up(file.size, alignment) - file.size;
    if (bytes == 0) continue;
    const StoredTensor& zeros = contents.new_tensors.emplace_back(
        blank_tensor({.name = {}, .dtype = DType::U8, .shape = {bytes}, .bytes = bytes}));
    append({&contents.stored.emplace_back(zeros), {DType::U8}, true});
    ++file.paddings;
  }
  return file;
}

/// From here on the reference is read as if `convert --like` had been given the source.
void adopt_config(WeightSet& reference, const Model& dense) {
  const WeightSet& source = *main_set_of(dense).weights;
  reference.has_original = true;
  reference.config = source.config;
  // An adapter may have changed the rope or untied the head.
  const Path name = source.folder / "config.json";
  if (const Json edited = dense.checkpoint.side_files.json(name);
      edited.is_object() && !source.config.named_by_user)
    reference.config.model = edited;
  if (auto text = gguf::text_model_config(reference))
    reference.config.model = Json::parse(std::move(*text), reference.config.path);
}

}  // namespace

void take_files_beside(Model& dense) {
  Checkpoint& source = dense.checkpoint;
  if (source.is_folder || dense.sets.empty()) return;
  const Config& config = dense.sets.front().weights->config;
  if (config.path.empty() || config.is_borrowed || config.named_by_user) return;
  for (const Path& folder : {Path(), Path(templates_folder)}) {
    if (!folder.empty() && !source.store->find(source.root / folder)) continue;
    for (const std::string& file : source.store->list(source.root / folder)) {
      const Path name = folder / file;
      if ((name == "config.json" || side_group_of(name) != SideGroup::none) &&
          source.store->is_file(source.root / name))
        source.side_files.add(name, source.root / name);
    }
  }
}

std::optional<Plan> plan_self_contained(const Model& dense, Model& reference,
                                        const QuantizeOptions& options, SelfContained& contents,
                                        Findings& findings) {
  WeightSet& weights = reference.checkpoint.sets.front();
  adopt_config(weights, dense);
  SideFiles used = dense.checkpoint.side_files;
  for (const auto& [name, file] : dense.checkpoint.side_files.all()) {
    if (side_group_of(name) == SideGroup::none || side_group_of(name) == SideGroup::processor)
      used.remove(name);
  }
  used.check(findings);
  const auto [tensors, is_language_model] =
      match_gguf_tensors(dense, reference.sets.front(), options, contents, findings);
  if (findings.failed()) return std::nullopt;

  release_freed_memory();  // Parsing a tokenizer leaves much.
  const Path& destination = options.destination;
  GgufKeys keys = gguf::inherited_keys(weights);
  keys.set("general.name", destination.stem().string());
  if (is_language_model)
    gguf::follow_fine_tune(keys, weights, dense.checkpoint.side_files, findings);
  contents.had_importance_matrix = std::ranges::any_of(weights.keys.values, [](const auto& entry) {
    return entry.first.starts_with("quantize.imatrix.");
  });

  PlanBuilder builder(options, {&dense.checkpoint, &reference.checkpoint});
  builder.select_sets(dense);
  Plan plan = builder.finish();
  plan.folder = folder_of(destination);
  plan.file_name = destination.filename();
  plan.summary.input_bytes = contents.summary.input_bytes;
  plan.encodes = true;

  const auto alignment =
      static_cast<u64>(weights.keys.integer("general.alignment").value_or(usual_gguf_alignment));
  const std::vector<GgufPart> parts =
      split_into_parts(tensors, options.max_shard_bytes.value_or(UINT64_MAX));
  if (parts.size() > UINT16_MAX) {
    fail(Code::limit_exceeded, {destination.string()},
         "it would have more than the {} parts that GGUF can count", with_commas(UINT16_MAX));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    std::string name = plan.file_name;
    if (parts.size() > 1) {
      name = gguf_part_name(destination.stem().string(), i + 1, parts.size(),
                            lowercase(destination.extension().string()));
      // Only the first part describes the model.
      if (i > 0) keys.remove_if([](std::string_view key) { return key != "general.alignment"; });
      keys.set("split.no", static_cast<u16>(i));
      keys.set("split.count", static_cast<u16>(parts.size()));
      keys.set("split.tensors.count", static_cast<i32>(tensors.size()));
    }
    plan.files.push_back(plan_part(std::move(name), parts[i], keys, alignment, contents));
  }
  return plan;
}

}  // namespace unquant::encode
