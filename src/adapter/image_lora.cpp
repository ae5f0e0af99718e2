#include "adapter/image_lora.h"

#include <algorithm>
#include <cmath>

#include "base/threads.h"
#include "tensor/grids.h"

namespace unquant {
namespace {

constexpr std::string_view config_key = "lora_adapter_metadata";

// The parts of a pipeline. They begin the keys of `Adapter::modules`.
constexpr std::string_view denoiser = "denoiser";
constexpr std::array<std::string_view, 3> text_encoders{"text_encoder", "text_encoder_2",
                                                        "text_encoder_3"};

struct PartPrefix {
  std::string_view text;
  std::string_view part;
};

constexpr PartPrefix prefixes_in_files[]{
    {"lora_unet_", denoiser},
    {"lora_transformer_", denoiser},
    {"unet.", denoiser},
    {"transformer.", denoiser},
    {"diffusion_model.", denoiser},
    {"lora_te_", text_encoders[0]},
    {"lora_te1_", text_encoders[0]},
    {"lora_te2_", text_encoders[1]},
    {"lora_te3_", text_encoders[2]},
    {"text_encoder.", text_encoders[0]},
    {"text_encoder_2.", text_encoders[1]},
    {"text_encoder_3.", text_encoders[2]},
};

/// In a checkpoint that holds a whole pipeline in one file.
constexpr PartPrefix prefixes_in_bases[]{
    {"model.diffusion_model.", denoiser},
    {"diffusion_model.", denoiser},
    {"cond_stage_model.transformer.", text_encoders[0]},
    {"conditioner.embedders.0.transformer.", text_encoders[0]},
    {"text_encoders.clip_l.transformer.", text_encoders[0]},
    {"text_encoders.clip_g.transformer.", text_encoders[1]},
    {"text_encoders.t5xxl.transformer.", text_encoders[2]},
};

PartPrefix prefix_of(std::string_view name, std::span<const PartPrefix> prefixes) {
  const auto found = std::ranges::find_if(
      prefixes, [&](const PartPrefix& prefix) { return name.starts_with(prefix.text); });
  return found == prefixes.end() ? PartPrefix{} : *found;
}

/// Underscores cannot be turned back into dots, so both sides' dots become underscores.
std::string layer_key(std::string_view part, std::string_view module) {
  std::string joined(module);
  // Early releases of diffusers kept the factors in an attention's processor.
  joined = replace_stars(joined, "*.processor.to_out", "*.to_out.0").value_or(joined);
  joined = replace_stars(joined, "*.processor.*", "*.*").value_or(joined);
  std::ranges::replace(joined, '.', '_');
  // Some releases of transformers keep a text encoder's layers in this member, and others do not.
  constexpr std::string_view wrapper = "text_model_";
  return fmt::format("{}/{}", part,
                     joined.substr(joined.starts_with(wrapper) ? wrapper.size() : 0));
}

constexpr LoraSuffix image_suffixes[]{
    {".lora_down.weight", &LoraModule::a},
    {".lora_up.weight", &LoraModule::b},
    {".lora_A.weight", &LoraModule::a},
    {".lora_B.weight", &LoraModule::b},
    {".lora_A.default.weight", &LoraModule::a},
    {".lora_B.default.weight", &LoraModule::b},
    {".lora.down.weight", &LoraModule::a},
    {".lora.up.weight", &LoraModule::b},
    {".lora_linear_layer.down.weight", &LoraModule::a},
    {".lora_linear_layer.up.weight", &LoraModule::b},
    {"_lora.down.weight", &LoraModule::a},
    {"_lora.up.weight", &LoraModule::b},
    {".lora_B.bias", &LoraModule::bias},
    {".lora_magnitude_vector", &LoraModule::magnitude},
    {".lora_magnitude_vector.weight", &LoraModule::magnitude},
    {".alpha", &LoraModule::alpha},
};

[[noreturn]] void refuse_other_method(const StoredTensor& tensor) {
  const bool is_lycoris = contains_any(tensor.name, {".hada_", ".lokr_", ".oft_", ".lora_mid",
                                                     ".on_input", ".w_norm"}) ||
                          ends_with_any(tensor.name, {".diff", ".diff_b", ".dora_scale"});
  refuse_tensor(tensor, "{}",
                is_lycoris
                    ? "is of LyCORIS or of its DoRA, and only plain LoRA can be merged"
                    : "is no part of a LoRA; if peft saved it, put adapter_config.json beside it");
}

double read_alpha(const StoredTensor& tensor) {
  float alpha = NAN;
  if (tensor.elements() == 1) {
    const std::string text = tensor.file->read_text(tensor.offset, tensor.bytes);
    const auto* bytes = reinterpret_cast<const u8*>(text.data());
    if (is_integer(tensor.dtype)) alpha = static_cast<float>(integer_at(tensor.dtype, bytes, 0));
    if (is_dense_float(tensor.dtype)) widen(tensor.dtype, bytes, {&alpha, 1});
  }
  if (!std::isfinite(alpha)) refuse_tensor(tensor, "is not one finite number");
  return alpha;
}

/// diffusers stores the configs of all parts in one object, with each key behind its part's prefix.
class StoredConfigs {
 public:
  explicit StoredConfigs(const Shard& weights) : file_(weights.file->path()) {
    const auto text = weights.header.metadata.find(config_key);
    if (text != weights.header.metadata.end())
      all_ = Json::parse(text->second, file_, Code::bad_adapter);
  }

  /// Null if the file has none for the part.
  const AdapterSettings* of(std::string_view prefix) {
    const auto [known, is_new] = settings_.try_emplace(prefix);
    if (is_new && all_.has(fmt::format("{}r", prefix))) {
      Json config = Json::parse(R"({"peft_type": "LORA"})", file_);
      for (const auto& [key, value] : all_.members()) {
        if (key.starts_with(prefix) && config.members().size() < most_keys)
          config = Json::parse(config.with(key.substr(prefix.size()), value.source()), file_);
      }
      known->second.emplace(config, file_);
    }
    return known->second ? &*known->second : nullptr;
  }

 private:
  static constexpr size_t most_keys = 256;

  const std::string& file_;
  Json all_;
  std::map<std::string_view, std::optional<AdapterSettings>> settings_;
};

}  // namespace

bool is_image_lora(const Shard& weights, bool has_config) {
  const auto& tensors = weights.header.tensors;
  const auto any_name = [&](const auto& test) {
    return std::ranges::any_of(tensors, test, &StoredTensor::name);
  };
  if (any_name([](std::string_view name) { return name.starts_with("lora_"); }) ||
      weights.header.metadata.contains(config_key))
    return true;
  return !has_config &&
         !Path(weights.file->path()).filename().string().starts_with("adapter_model") &&
         !any_name([](std::string_view name) { return name.starts_with(peft_prefix); });
}

Adapter read_image_lora(const Path& path, Shard weights) {
  const Json plain = Json::parse(R"({"peft_type": "LORA", "r": 1, "lora_alpha": 1})", {});
  Adapter adapter{path, {plain, {}}, std::move(weights)};
  StoredConfigs configs(adapter.weights);
  for (const StoredTensor& tensor : adapter.weights.header.tensors) {
    const auto* suffix = std::ranges::find_if(
        image_suffixes, [&](const LoraSuffix& each) { return tensor.name.ends_with(each.text); });
    if (suffix == std::end(image_suffixes)) refuse_other_method(tensor);
    std::string_view name = tensor.name;
    name.remove_suffix(suffix->text.size());
    const PartPrefix prefix = prefix_of(name, prefixes_in_files);
    name.remove_prefix(prefix.text.size());

    LoraModule& module =
        adapter.modules[layer_key(prefix.part.empty() ? denoiser : prefix.part, name)];
    suffix->fill(module, tensor);
    adapter.used.push_back(&tensor);
    if (const AdapterSettings* settings = configs.of(prefix.text))
      module.layer = settings->layer(name);
  }

  std::vector<LoraModule*> modules;
  modules.reserve(adapter.modules.size());
  for (auto& [name, module] : adapter.modules) modules.push_back(&module);
  const u64 readers = is_far(adapter.weights.file->medium()) ? far_readers : 1;
  for_each_in_parallel(modules.size(), readers, [&](u64 i) {
    LoraModule& module = *modules[i];
    const u64 rank = module.a && module.a->rank() > 0 ? std::max<u64>(module.a->shape[0], 1) : 1;
    if (module.alpha) module.layer = {rank, read_alpha(*module.alpha) / static_cast<double>(rank)};
    if (!module.layer) module.layer = {rank, 1};
  });
  return adapter;
}

ImageLayers::ImageLayers(BaseNames& base) {
  for (BaseTensor& tensor : base.all()) {
    const WeightSet& weights = *tensor.set->weights;
    const PartPrefix prefix = prefix_of(tensor.name, prefixes_in_bases);
    const std::string folder = weights.folder.string();
    std::vector<std::string_view> parts;
    if (!prefix.part.empty()) {
      parts = {prefix.part};
    } else if (is_among(folder, text_encoders)) {
      parts = {folder};
      // FLUX has T5 as its second text encoder, which kohya numbers as the third.
      if (folder == text_encoders[1] && tensor.set->description->model_type == "t5")
        parts.push_back(text_encoders[2]);
    } else if (folder.empty() && weights.config.model.has("model_type")) {
      parts.assign(text_encoders.begin(), text_encoders.end());
    } else if (folder.empty() || starts_with_any(folder, {"unet", "transformer"})) {
      parts = {denoiser};
    }
    for (const std::string_view part : parts)
      tensors_.emplace(layer_key(part, tensor.name.substr(prefix.text.size())), &tensor);
  }
}

BaseTensor& ImageLayers::require(const std::string& module, std::string_view leaf,
                                 const StoredTensor& wanted_by) const {
  const auto [first, end] = tensors_.equal_range(fmt::format("{}_{}", module, leaf));
  if (first != end && std::next(first) == end) return *first->second;
  if (first != end) {
    const auto name_of = [](const BaseTensor* tensor) {
      return quote(tensor->set->weights->qualified(tensor->name));
    };
    refuse_tensor(wanted_by,
                  "could be for {} or {}; give only the weights that it was trained on as SOURCE",
                  name_of(first->second), name_of(std::next(first)->second));
  }
  const std::string part = module.substr(0, module.find('/') + 1);
  const auto nearest = tensors_.lower_bound(part);
  if (nearest == tensors_.end() || !nearest->first.starts_with(part)) {
    refuse_tensor(wanted_by, "is for a {}, and SOURCE has none; give the whole pipeline as SOURCE",
                  part.substr(0, part.size() - 1));
  }
  refuse_tensor(wanted_by,
                "has no place among the base's layers, such as {}; the file is for another layout "
                "of the model, or for another model: the original checkpoint and diffusers' folder "
                "name their layers differently, so give the one that it was trained on as SOURCE",
                quote(nearest->second->name));
}

}  // namespace unquant
