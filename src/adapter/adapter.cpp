#include "adapter/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/json_text.h"
#include "base/text.h"
#include "checkpoint/file_names.h"
#include "checkpoint/shard.h"
#include "model/renaming.h"
#include "storage/files.h"

namespace unquant {
namespace {

struct LoraSuffix {
  std::string_view text;
  const StoredTensor* LoraModule::*place;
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
  constexpr std::string_view prefix = "base_model.model.";
  std::string_view name = tensor.name;
  if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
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
  for (const auto& [suffix, place] : lora_suffixes) {
    const auto module = strip_suffix(unwrapped, suffix);
    if (!module) continue;
    if (const StoredTensor* other = std::exchange(adapter.modules[*module].*place, &tensor)) {
      fail(Code::bad_adapter, tensor.location(), "{} and {} are two names for one tensor",
           quote(other->name), quote(tensor.name));
    }
    return;
  }
  const bool is_base_layer = std::erase(components, "base_layer") > 0;
  std::erase(components, "modules_to_save");
  adapter.saved.push_back({fmt::format("{}", fmt::join(components, ".")), &tensor, is_base_layer});
}

/// Python writes numbers that JSON lacks, and those are read as -1. As strings, they are refused.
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

std::optional<Adapter> read_adapter(const Path& path, Checkpoint& base, Findings& findings) {
  const Store& store = *base.store;
  const auto found = store.find(path);
  if (!found) store.fail_missing(path);
  Path folder = found->is_folder() ? path : folder_of(path);
  // Paths are tidied by their spelling, which is only sound with no ".." after a link.
  if (store.find(tidy(folder)) != store.find(folder)) folder = store.resolve(folder);
  const bool names_weights = !found->is_folder() && path.filename() != adapter_config_name;
  const Path weights = names_weights ? path : tidy(folder / "adapter_model.safetensors");
  const Path config = tidy(folder / adapter_config_name);
  base.inputs.insert(base.inputs.end(), {weights, config});

  if (!store.is_file(config)) {
    fail(Code::bad_adapter, {path.string()},
         "there is no {} {} it, and without that the strength of the adapter is unknown",
         adapter_config_name, found->is_folder() ? "in" : "beside");
  }
  const std::string text = store.read_text(config);
  const Json json = Json::parse(with_non_numbers_quoted(text), config.string(), Code::bad_adapter);
  AdapterSettings settings(json, config.string());
  report_unknown_settings(json, config.string(), findings);
  if (!store.is_file(weights)) {
    fail(Code::bad_adapter, {path.string()}, "there is no adapter_model.safetensors {} it{}",
         found->is_folder() ? "in" : "beside",
         store.is_file(folder / "adapter_model.bin")
             ? "; adapter_model.bin is a pickle, so load it in peft and save it again"
             : "");
  }
  ShardWithFaults opened =
      std::move(open_shards_apart(store, {&weights, 1}, 1, findings.policy())[0]);
  for (Finding& fault : opened.faults) findings.add(std::move(fault));
  if (!opened.is_sound) return std::nullopt;
  check_for_cut_downloads({&opened.shard, 1}, findings);

  Adapter adapter{path, std::move(settings), std::move(opened.shard)};
  for (const StoredTensor& tensor : adapter.weights.header.tensors) sort_tensor(tensor, adapter);
  if (adapter.used.empty()) {
    fail(Code::bad_adapter, {weights.string()},
         "it has no tensor to merge; was it saved from a sharded model, without gathering it?");
  }
  adapter.checksum = hash_of_text(text);
  adapter.files = bring_trained_files(folder, weights, base, findings);
  return adapter;
}

}  // namespace

std::optional<Adapter> open_adapter(const Path& path, Checkpoint& base, Findings& findings) {
  try {
    return read_adapter(path, base, findings);
  } catch (const Error& error) {
    rethrow_if_fatal(error);
    findings.add(error.finding());
    return std::nullopt;
  }
}

}  // namespace unquant
