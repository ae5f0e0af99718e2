// No config, name or shape of an adapter crashes a merge. One that is accepted has changed the
// model, stays within its tensors, and gives the same bytes however it is read.
#include <fuzzer/FuzzedDataProvider.h>

#include "adapter/apply.h"
#include "commands/validate/validate.h"
#include "require.h"
#include "support/memory_store.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

constexpr std::string_view settings[]{R"("use_rslora": true)",
                                      R"("fan_in_fan_out": true)",
                                      R"("lora_alpha": 1e37)",
                                      R"("alpha_pattern": {"c.*": 2, "lm_head": 3})",
                                      R"("rank_pattern": {"up_proj": 2})",
                                      R"("trainable_token_indices": [3, 0])",
                                      R"("task_type": "SEQ_CLS")",
                                      R"("target_modules": ".*attn")",
                                      R"("target_parameters": ["down_proj"])"};
constexpr std::string_view base_configs[]{
    "{}", R"({"model_type": "gpt2", "vocab_size": 3})", R"({"model_type": "gpt_oss"})",
    R"({"tie_word_embeddings": true, "text_config": {"vocab_size": 3}})",
    R"({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "vocab_size": 3,
        "hidden_size": 2, "num_attention_heads": 1, "num_hidden_layers": 0,
        "tie_word_embeddings": true})"};

using Shapes = std::map<std::string, Shape>;

u64 size_from(FuzzedDataProvider& input) { return input.ConsumeIntegralInRange<u64>(0, 4); }

Shape shape_from(FuzzedDataProvider& input) {
  Shape shape(size_from(input));
  for (u64& size : shape) size = size_from(input);
  return shape;
}

/// Sound inputs get furthest, so each has one fault at most.
Shapes spoiled(Shapes shapes, FuzzedDataProvider& input) {
  if (shapes.empty() || !input.ConsumeBool()) return shapes;
  const u64 position = input.ConsumeIntegralInRange<u64>(0, shapes.size() - 1);
  auto tensor = shapes.extract(std::next(shapes.begin(), static_cast<ptrdiff_t>(position)));
  if (input.ConsumeBool()) return shapes;
  if (input.ConsumeBool()) {
    tensor.mapped() = shape_from(input);
  } else {
    tensor.key().erase(0, input.ConsumeIntegralInRange<size_t>(0, tensor.key().size()));
  }
  shapes.insert(std::move(tensor));
  return shapes;
}

std::string file_of(const Shapes& shapes) {
  std::vector<TensorData> tensors;
  tensors.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) {
    std::vector<float> values(element_count(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i + name.size()) / 7;
    tensors.push_back({name, DType::F32, shape, raw_bytes(values)});
  }
  return shard_of(tensors);
}

Shapes base_shapes(FuzzedDataProvider& input) {
  Shapes shapes{{"model.embed_tokens.weight", {3, 2}},
                {"model.norm.weight", {2}},
                {"model.c_attn.weight", {3, 3}},
                {"model.c_attn.bias", {3}},
                {"model.conv.weight", {2, 2, 2}}};
  if (input.ConsumeBool()) shapes["lm_head.weight"] = {3, 2};
  if (input.ConsumeBool()) {
    shapes["model.mlp.experts.gate_up_proj"] = {2, 4, 2};
    shapes["model.mlp.experts.down_proj"] = {2, 2, 2};
  } else {
    for (const char* name : {"0.w1", "0.w2", "0.w3", "1.w1", "1.w2", "1.w3"})
      shapes[fmt::format("model.block_sparse_moe.experts.{}.weight", name)] = {2, 2};
  }
  return spoiled(std::move(shapes), input);
}

Shapes adapter_shapes(FuzzedDataProvider& input, bool dora) {
  Shapes shapes;
  const auto maybe = [&](const Shapes& tensors) {
    if (!input.ConsumeBool()) return false;
    shapes.insert(tensors.begin(), tensors.end());
    return true;
  };
  const auto maybe_pair = [&](const std::string& module, const Shape& a, const Shape& b) {
    if (maybe({{module + ".lora_A.weight", a}, {module + ".lora_B.weight", b}}) && dora)
      shapes[module + ".lora_magnitude_vector"] = {b[0]};
  };
  const u64 tokens = input.ConsumeBool() ? 4 : 3;
  maybe_pair("transformer.c_attn", {1, 3}, {3, 1});
  maybe_pair("model.conv", {1, 2, 2}, {2, 1, 1});
  maybe_pair("lm_head", {1, 2}, {tokens, 1});
  maybe_pair("model.mlp.experts", {2, 2}, {2, 2});
  maybe_pair("model.mlp.experts.base_layer", {2, 2}, {4, 2});
  maybe(
      {{"embed_tokens.lora_embedding_A", {1, tokens}}, {"embed_tokens.lora_embedding_B", {2, 1}}});
  maybe({{"transformer.c_attn.lora_B.bias", {3}}});
  maybe_pair("model.mlp.experts.1.up_proj", {1, 2}, {2, 1});
  maybe({{"model.embed_tokens.token_adapter.trainable_tokens_delta", {2, 2}}});
  maybe({{"score.weight", {1, 2}}});
  for (const char* name : {"embed_tokens.weight", "lm_head.weight", "lm_head.base_layer.weight"})
    maybe({{name, {tokens, 2}}});
  return spoiled(std::move(shapes), input);
}

/// It is left open.
std::string adapter_config(FuzzedDataProvider& input, bool dora) {
  std::string text =
      fmt::format(R"({{"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_dora": {}, )"
                  R"("target_parameters": ["down_proj", "gate_up_proj"])",
                  dora);
  for (const std::string_view setting : settings) {
    if (input.ConsumeBool()) text.append(", ").append(setting);
  }
  return text;
}

std::map<Path, std::string> files_from(FuzzedDataProvider& input) {
  std::map<Path, std::string> files;
  const bool dora = input.ConsumeBool();
  files["/a/adapter_model.safetensors"] = file_of(adapter_shapes(input, dora));
  files["/m/model.safetensors"] = file_of(base_shapes(input));
  std::string& base = files["/m/config.json"] = input.PickValueInArray(base_configs);
  std::string& adapter = files["/a/adapter_config.json"] = adapter_config(input, dora);

  // The rest of the input is text, for one of several places.
  const u64 place = size_from(input);
  const std::string rest = input.ConsumeRemainingBytesAsString();
  if (place == 1) adapter += fmt::format(R"(, "alpha_pattern": {{"{}": 1}})", rest);
  if (place == 2) adapter += rest;
  adapter = place == 3 ? rest : adapter + "}";
  if (place == 4) base = "{" + rest + "}";
  return files;
}

void check_merged(const Model& model) {
  bool any_adapted = false;
  for (const OutputTensor& tensor : model.sets.at(0).tensors) {
    if (!tensor.adapted()) continue;
    any_adapted = true;
    const std::string whole = read_whole({&tensor, {DType::F32}}, limits_for(4 * KiB));
    require(whole.size() == element_count(tensor.shape) * sizeof(float), "all of it is written");
    require(whole == read_whole({&tensor, {DType::F32}}, limits_for(16)), "chunks do not matter");
  }
  require(any_adapted, "an adapter is never passed over");
  for (const auto& [name, file] : model.checkpoint.side_files.all()) {
    if (file.text && name.extension() == ".json")
      require(Json::parse(*file.text, name.string()).is_object(), "an edited config is still one");
  }
}

void check_adapter(FuzzedDataProvider& input) {
  const u64 times = input.ConsumeBool() ? 2 : 1;
  ModelOptions options;
  options.source.store = std::make_shared<MemoryStore>(files_from(input));

  Findings findings;
  ModelLoader loader(options);
  const auto model = loader.load("/m", findings);
  Findings of_gate;
  check_release_files(*ModelLoader(options).load("/a", of_gate), of_gate);
  std::vector<Adapter> adapters;
  for (u64 i = 0; i < times; ++i) {
    if (auto adapter = open_adapter({"/a"}, model->checkpoint, findings))
      adapters.push_back(std::move(*adapter));
  }
  if (findings.failed()) return;
  const auto same_values = [](const OutputTensor& a, const OutputTensor& b) {
    return read_floats(a) == read_floats(b);
  };
  apply_adapters(adapters, *model, loader, same_values, findings);
  try {
    if (!findings.failed()) check_merged(*model);
  } catch (const Error& error) {
    require(contains(error.what(), "cannot rescale"), "only DoRA's norms can fail so late");
  }
}

}  // namespace
}  // namespace unquant::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const unquant::u8* data, size_t size) {
  FuzzedDataProvider input(data, size);
  unquant::test::check_adapter(input);
  return 0;
}
