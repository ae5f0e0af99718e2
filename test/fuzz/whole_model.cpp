// Fusing experts and holding a folder against its config never crash, whatever the names, shapes
// and side files. What is accepted has every stored value, once.
#include <fuzzer/FuzzedDataProvider.h>

#include "commands/validate/validate.h"
#include "require.h"
#include "schema/table.h"
#include "support/memory_store.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

constexpr std::string_view model_types[]{"llama",   "mixtral", "granitemoe", "gemma4",
                                         "step3p5", "llama4",  "gpt_oss",    "qwen3_vl_moe"};
constexpr std::string_view components[]{
    "0",         "1",       "2",         "4294967295",   "layers",        "experts",
    "gate_proj", "up_proj", "down_proj", "input_linear", "gate_up_projs", "mlp",
    "attn",      "weight",  "bias",      "lm_head",      "wte",           "_orig_mod"};
constexpr std::string_view config_keys[]{
    "num_hidden_layers",  "hidden_size", "vocab_size",    "num_experts", "tie_word_embeddings",
    "is_encoder_decoder", "layer_types", "vision_config", "auto_map",    "num_kv_shared_layers"};
constexpr std::string_view config_values[]{
    "1", "2", "3", "9007199254740992", "true", "[1,2,1]", R"({"depth": 2, "a": "b.C"})"};
constexpr std::string_view side_files[]{"tokenizer.json", "tokenizer_config.json", "modules.json",
                                        "model_index.json"};

u64 up_to(FuzzedDataProvider& input, u64 most) {
  return input.ConsumeIntegralInRange<u64>(0, most);
}

std::vector<TensorData> model_tensors(FuzzedDataProvider& input) {
  std::map<std::string, Shape> shapes;
  const bool biases = input.ConsumeBool();
  for (u64 expert = up_to(input, 3); expert-- > 0;) {
    for (const std::string_view name : {"gate_proj", "up_proj", "down_proj"}) {
      const std::string module = fmt::format("model.layers.0.mlp.experts.{}.{}", expert, name);
      const Shape shape = name == "down_proj" ? Shape{5, 2} : Shape{2, 5};
      shapes[module + ".weight"] = shape;
      if (biases) shapes[module + ".bias"] = {shape[0]};
    }
  }
  for (u64 count = up_to(input, 12); count > 0; --count) {
    std::string name = input.ConsumeBool() ? "model.layers" : "model";
    for (u64 length = up_to(input, 6); length > 0; --length)
      name.append(".").append(input.PickValueInArray(components));
    Shape& shape = shapes[name] = Shape(up_to(input, 3));
    for (u64& size : shape) size = up_to(input, 5);
  }
  std::vector<TensorData> tensors;
  tensors.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) tensors.push_back({name, DType::BF16, shape});
  return tensors;
}

std::string model_config(FuzzedDataProvider& input) {
  const std::string_view type = input.PickValueInArray(model_types);
  std::string text =
      fmt::format(R"({{"transformers_version": "4.0", "model_type": "{}", "architectures": ["{}"])",
                  type, input.ConsumeBool() ? model_class_for("AutoModelForCausalLM", type) : "");
  for (u64 count = up_to(input, 6); count > 0; --count) {
    const std::string_view key = input.PickValueInArray(config_keys);
    text += fmt::format(R"(, "{}": {})", key, input.PickValueInArray(config_values));
  }
  return text + "}";
}

void check_whole_model(FuzzedDataProvider& input) {
  const std::vector<TensorData> tensors = model_tensors(input);
  std::map<Path, std::string> files{{"/m/model.safetensors", shard_of(tensors)},
                                    {"/m/config.json", model_config(input)}};
  ModelOptions options;
  if (input.ConsumeBool()) options.renames.push_back({"*.0.*.bias", "*.1.*.weight"});
  const Path side_file = Path("/m") / input.PickValueInArray(side_files);
  files[side_file] = input.ConsumeRemainingBytesAsString();
  options.source.store = std::make_shared<MemoryStore>(std::move(files));

  Findings findings;
  const auto model = ModelLoader(options).load("/m", findings);
  const ModelSet& set = model->sets.at(0);
  size_t bytes = 0;
  for (const OutputTensor& tensor : set.tensors) {
    require(tensor.units() == element_count(tensor.shape), "segments fill their tensor");
    bytes += read_whole({&tensor, {DType::BF16}}, limits_for(700)).size();
  }
  for (const TensorData& tensor : tensors) bytes -= tensor.bytes.size();
  require(bytes == 0 || findings.failed(), "every stored value is written once");
  check_release_weights(set, findings);
  check_release_files(*model, findings);
}

}  // namespace
}  // namespace unquant::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const unquant::u8* data, size_t size) {
  FuzzedDataProvider input(data, size);
  unquant::test::check_whole_model(input);
  return 0;
}
