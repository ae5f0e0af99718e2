#include "adapter/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "adapter/image_lora.h"
#include "base/hash.h"
#include "base/json.h"
#include "checkpoint/file_names.h"
#include "checkpoint/shard.h"
#include "checkpoint/tokens.h"
#include "model/selection.h"
#include "storage/files.h"

namespace unquant {
namespace {

/// Whether a file holds settings that training may change. A run's scripts and notes stay behind.
bool is_trained_setting(const std::string& name) {
  return side_group_of(name) != SideGroup::none ||
         is_one_of(name, {"modules.json", "config_sentence_transformers.json",
                          "sentence_bert_config.json"}) ||
         (name.ends_with(".py") &&
          starts_with_any(name, {"tokenization_", "processing_", "image_processing_"}));
}

bool may_be_trained_weights(const std::string& name) {
  return (has_shard_extension(name) || is_torch_file(name)) && !is_training_state(name) &&
         !is_training_record(name, false) && !name.starts_with("adapter_model");
}

/// Overlays the side files of `base` with those of `folder`, where the adapter is the file
/// `weights`. Reports other weights in the folder that the merged model would lack.
class TrainedFiles {
 public:
  TrainedFiles(const Path& folder, const Path& weights, Checkpoint& base, Findings& findings)
      : folder_(folder),
        weights_(weights),
        base_(base),
        store_(*base.store),
        findings_(findings),
        found_(&store_) {}

  TrainedChanges bring() {
    SideFiles& files = base_.side_files;
    forget_own_copy();
    if (store_.find(folder_) == store_.find(base_.root)) return {};

    gather();
    const bool forgets_end = found_.has(SideGroup::generation) &&
                             found_.json("generation_config.json")["eos_token_id"].is_null();
    const bool may_change_end = found_.has(SideGroup::tokenizer_settings) || forgets_end;
    const std::string old_end =
        may_change_end && !forgets_end ? special_token(files, "eos_token") : "";
    const bool has_vocabulary =
        found_.has(SideGroup::vocabulary) || found_.has(SideGroup::vocabulary_source);
    const auto old_count = has_vocabulary ? token_count(files) : std::nullopt;
    for (const Path& module : replaced_) files.remove_folder(module);
    files.overlay(found_);
    take_config();
    if (const std::string end = may_change_end ? special_token(files, "eos_token") : "";
        !end.empty() && end != old_end) {
      if (const auto id = token_id(files, end)) add_end_token(files, *id);
    }
    const auto count = old_count ? token_count(files) : std::nullopt;
    return {std::move(replaced_), count > old_count ? count : std::nullopt};
  }

 private:
  Path full(const Path& name) const { return tidy(folder_ / name); }

  /// An adapter that lies beside its base would otherwise be applied a second time.
  void forget_own_copy() {
    const Path name =
        Path("adapter_model")
            .replace_extension(is_torch_file(weights_.native()) ? ".bin" : ".safetensors");
    SideFiles own(&store_);
    own.add(name, weights_);
    if (!base_.side_files.has_same(name, own)) return;
    base_.side_files.remove(name);
    base_.side_files.remove(adapter_config_name);
  }

  void take(const Path& name) {
    if (!store_.find(full(name))) store_.fail_missing(full(name));
    if (!store_.is_file(full(name))) return;
    found_.add(name, full(name));
    base_.inputs.push_back(full(name));
  }

  void gather() {
    std::vector<std::string> subfolders;
    for (const std::string& name : store_.list(folder_)) {
      if (name.starts_with('.') || is_destination(full(name))) continue;
      if (store_.is_folder(full(name))) {
        if (!is_training_record(name, true)) subfolders.push_back(name);
      } else if (is_trained_setting(name) ||
                 (may_be_trained_weights(name) && base_.side_files.has(name))) {
        take(name);
      } else {
        refuse_if_trained(name);
      }
    }

    std::set<Path> modules;
    const Json listed =
        (found_.has("modules.json") ? found_ : base_.side_files).json("modules.json");
    for (const Json& module : listed.items()) modules.emplace(module["path"].string());
    for (const std::string& subfolder : subfolders) {
      const std::vector<std::string> names = store_.list(full(subfolder));
      // peft saves a model's other adapters in subfolders, and users put their merges there.
      if (std::ranges::count(names, adapter_config_name) > 0 || is_whole_model(subfolder)) continue;
      if (modules.contains(subfolder) || subfolder == templates_folder) {
        take_folder(subfolder);
        if (std::ranges::any_of(names, may_be_trained_weights)) replaced_.emplace_back(subfolder);
      } else {
        for (const std::string& name : names) refuse_if_trained(Path(subfolder) / name);
      }
    }
  }

  /// sentence-transformers' router keeps its modules one level further down.
  void take_folder(const Path& folder, int levels = 2) {
    for (const std::string& name : store_.list(full(folder))) {
      if (name.starts_with('.')) continue;
      if (levels > 1 && store_.is_folder(full(folder / name)))
        take_folder(folder / name, levels - 1);
      take(folder / name);
    }
  }

  bool is_destination(const Path& path) const {
    return base_.destination && store_.find(*base_.destination) == store_.find(path);
  }

  bool is_whole_model(const Path& folder) const {
    const Path name = "config.json";
    const Json config = read_json_quietly(store_, full(folder / name));
    return config.has("model_type") &&
           config["model_type"] == base_.side_files.json(name)["model_type"];
  }

  /// Beside the file that the user named there may be others like it, such as earlier steps.
  bool is_another_adapter(const Path& path) const {
    if (!has_shard_extension(path.native())) return false;
    Findings unheard;
    return std::ranges::any_of(
        open_shard(store_, path, unheard).header.tensors,
        [](const StoredTensor& tensor) { return contains(tensor.name, "lora_A"); });
  }

  void refuse_if_trained(const Path& name) {
    const Path path = full(name);
    if (!may_be_trained_weights(name.filename().string()) || !store_.is_file(path)) return;
    const auto is_this_file = [&](const Path& input) {
      return input.filename() == path.filename() && store_.find(input) == store_.find(path);
    };
    if (std::ranges::any_of(base_.inputs, is_this_file) || is_another_adapter(path)) return;
    findings_.add(Code::unmerged_weights, {path.string()},
                  "these weights lie beside the adapter, and the merged model would lack them; if "
                  "they were trained with it, as a projector is, load them into the base first");
  }

  void take_config() {
    const Path name = "config.json";
    if (!store_.is_file(full(name)) || !base_.side_files.has(name)) return;
    SideFiles own(&store_);
    own.add(name, full(name));
    base_.inputs.push_back(full(name));
    const Json before = base_.side_files.json(name);
    const Json after = own.json(name);
    if (!before.is_object() || !after.is_object() || before["model_type"] != after["model_type"])
      return;
    base_.side_files.take_trained_settings(name, after);
    base_.side_files.take_trained_settings(name, after["text_config"], "text_config");
  }

  const Path& folder_;
  const Path& weights_;
  Checkpoint& base_;
  const Store& store_;
  Findings& findings_;
  SideFiles found_;
  std::vector<Path> replaced_;
};

constexpr std::array<LoraSuffix, 7> lora_suffixes{{
    {".lora_A.weight", &LoraModule::a},
    {".lora_B.weight", &LoraModule::b},
    {".lora_embedding_A", &LoraModule::embedding_a},
    {".lora_embedding_B", &LoraModule::embedding_b},
    {".lora_magnitude_vector", &LoraModule::magnitude},
    {".lora_magnitude_vector.weight", &LoraModule::magnitude},
    {".lora_B.bias", &LoraModule::bias},
}};

void sort_tensor(const StoredTensor& tensor, Adapter& adapter) {
  std::string_view name = tensor.name;
  if (name.starts_with(peft_prefix)) name.remove_prefix(peft_prefix.size());
  std::vector<std::string_view> components = split(name, '.');
  // VeLoRA and MonteCLoRA save tensors that only their training uses.
  if (std::ranges::any_of(components, [](std::string_view component) {
        return is_one_of(component,
                         {"original_module", "lora_velora_embed", "lora_monteclora_sampler"});
      }))
    return;
  std::erase_if(components, is_wrapper_name);
  const std::string unwrapped = fmt::format("{}", fmt::join(components, "."));
  adapter.used.push_back(&tensor);
  for (const LoraSuffix& suffix : lora_suffixes) {
    if (const auto module = strip_suffix(unwrapped, suffix.text))
      return suffix.fill(adapter.modules[*module], tensor);
  }
  if (const auto module = strip_suffix(unwrapped, ".token_adapter.trainable_tokens_delta")) {
    adapter.token_rows[*module] = &tensor;
    return;
  }
  std::erase(components, "token_adapter");
  const bool is_base_layer = std::erase(components, "base_layer") > 0;
  std::erase(components, "modules_to_save");
  adapter.saved.push_back({fmt::format("{}", fmt::join(components, ".")), &tensor, is_base_layer});
}

/// Python writes NaN and Infinity, which the parser reads as -1. Quoting them gets them refused.
std::string with_non_numbers_quoted(std::string_view text) {
  std::string quoted;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    end = json_token_end(text, begin);
    const std::string_view token = text.substr(begin, end - begin);
    const char* mark = is_one_of(token, {"NaN", "Infinity", "-Infinity"}) ? "\"" : "";
    quoted.append(mark).append(token).append(mark);
  }
  return quoted;
}

/// peft's names come first. An image model's LoRA has any name, so it must be the only file.
Path weights_in(const Store& store, const Path& folder, const Path& given) {
  for (const char* name : {"adapter_model.safetensors", "adapter_model.bin",
                           "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"}) {
    if (store.is_file(tidy(folder / name))) return tidy(folder / name);
  }
  std::vector<std::string> names = store.list(folder);
  std::erase_if(names, [](const std::string& name) {
    return name.starts_with('.') || !has_shard_extension(name);
  });
  const bool is_of_peft = store.is_file(tidy(folder / adapter_config_name));
  if (names.size() == 1 && !is_of_peft) return tidy(folder / names.front());
  fail(Code::bad_adapter, {given.string()}, "there is no adapter_model.safetensors {} it{}",
       store.is_folder(given) ? "in" : "beside",
       names.empty()
           ? ""
           : "; pass a file by name, such as " + shell_path(tidy(folder / names.front()).string()));
}

Adapter read_peft_adapter(const Path& path, const Path& folder, Shard shard, Checkpoint& base,
                          Findings& findings) {
  const Store& store = *base.store;
  const Path weights = shard.file->path();
  const Path config = tidy(folder / adapter_config_name);
  if (!store.is_file(config)) {
    fail(Code::bad_adapter, {path.string()},
         "there is no {} {} it, and without that the strength of the adapter is unknown",
         adapter_config_name, store.is_folder(path) ? "in" : "beside");
  }
  const std::string text = store.read_text(config);
  const Json json = Json::parse(with_non_numbers_quoted(text), config.string(), Code::bad_adapter);
  Adapter adapter{path, {json, config.string()}, std::move(shard)};
  report_unknown_settings(json, config.string(), findings);
  for (const StoredTensor& tensor : adapter.weights.header.tensors) sort_tensor(tensor, adapter);

  if (adapter.settings.trains_tokens() && adapter.token_rows.empty()) {
    fail(Code::bad_adapter, {config.string()},
         "trainable_token_indices is set, but the weights have no trained rows for those tokens; "
         "do the two files belong together?");
  }
  adapter.checksum = hash_of_text(text);
  adapter.files = TrainedFiles(folder, weights, base, findings).bring();
  return adapter;
}

std::optional<Adapter> read_adapter(const AdapterChoice& choice, Checkpoint& base,
                                    Findings& findings) {
  const Store& store = *base.store;
  const Path& path = choice.path;
  const auto found = store.find(path);
  if (!found) store.fail_missing(path);
  Path folder = found->is_folder() ? path : folder_of(path);
  // `tidy` works on the text of a path, which goes wrong where ".." follows a symbolic link.
  if (store.find(tidy(folder)) != store.find(folder)) folder = store.resolve(folder);
  const bool names_weights = !found->is_folder() && path.filename() != adapter_config_name;
  const Path weights = names_weights ? path : weights_in(store, folder, path);
  const Path config = tidy(folder / adapter_config_name);
  base.inputs.insert(base.inputs.end(), {weights, config});

  ShardWithFaults opened =
      std::move(open_shards_apart(store, {&weights, 1}, {}, findings.policy())[0]);
  for (Finding& fault : opened.faults) findings.add(std::move(fault));
  if (!opened.is_sound) return std::nullopt;
  if (const auto& unreadable = opened.shard.header.unreadable; !unreadable.empty()) {
    fail(Code::bad_adapter, unreadable.front().location, "{} is no plain tensor",
         quote(unreadable.front().location.tensor));
  }
  check_for_cut_downloads({&opened.shard, 1}, findings);

  Adapter adapter = is_image_lora(opened.shard, store.is_file(config))
                        ? read_image_lora(path, std::move(opened.shard))
                        : read_peft_adapter(path, folder, std::move(opened.shard), base, findings);
  if (adapter.used.empty()) {
    fail(Code::bad_adapter, {weights.string()},
         "it has no tensor to merge; was it saved from a sharded model, without gathering it?");
  }
  adapter.strength = choice.strength;
  return adapter;
}

}  // namespace

void LoraSuffix::fill(LoraModule& module, const StoredTensor& tensor) const {
  if (const StoredTensor* other = std::exchange(module.*place, &tensor)) {
    fail(Code::bad_adapter, tensor.location(), "{} and {} are two names for one tensor",
         quote(other->name), quote(tensor.name));
  }
}

std::optional<Adapter> open_adapter(const AdapterChoice& choice, Checkpoint& base,
                                    Findings& findings) {
  return reporting_errors(findings, [&] { return read_adapter(choice, base, findings); });
}

}  // namespace unquant
