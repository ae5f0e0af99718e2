// The table of families, and recognition through it, on checkpoints in memory.
#include <algorithm>

#include "model/model.h"
#include "support/catch.h"
#include "support/memory_store.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

struct Loaded {
  Findings findings;
  std::unique_ptr<Model> model;

  Loaded(const std::vector<TensorData>& tensors, const std::string& quantization) {
    ModelOptions options;
    options.source.store = std::make_shared<MemoryStore>(std::map<Path, std::string>{
        {"/m/model.safetensors", shard_of(tensors)},
        {"/m/config.json", fmt::format(R"({{"quantization_config": {}}})", quantization)}});
    model = ModelLoader(options).load("/m", findings);
  }

  const ModelSet& set() const { return model->sets.at(0); }
  std::string errors() const {
    std::string text;
    for (const Finding& finding : findings.all()) {
      if (finding.severity == Severity::error)
        text += fmt::format("[{}] {}\n", info(finding.code).name, finding.message);
    }
    return text;
  }
};

std::vector<TensorData> gptq_layer(const std::string& module) {
  return {{module + ".qweight", DType::I32, {8, 8}},
          {module + ".qzeros", DType::I32, {2, 1}},
          {module + ".scales", DType::F32, {2, 8}}};
}

const std::vector<TensorData> fp8_layer{{"p.weight_scale_inv", DType::F32, {2, 2}},
                                        {"p.weight", DType::F8_E4M3, {160, 160}}};

TEST_CASE("no two families claim one method, file or assumption") {
  std::multiset<std::string_view> claims(vocabulary().settings_files.begin(),
                                         vocabulary().settings_files.end());
  claims.insert(vocabulary().assumptions.begin(), vocabulary().assumptions.end());
  for (const Family& family : families()) {
    claims.insert(family.methods.begin(), family.methods.end());
    CHECK(family.name.empty() == family.summary.empty());
    CHECK((family.method_keys.empty() || !family.methods.empty()));
  }
  CHECK(std::ranges::adjacent_find(claims) == claims.end());
}

TEST_CASE("a weight's recipe does not depend on the weight before it") {
  std::vector<TensorData> tensors = gptq_layer("a");
  for (const TensorData& part : gptq_layer("b")) tensors.push_back(part);
  const Loaded both(tensors, R"({"quant_method": "gptq"})");
  REQUIRE(both.set().tensors.size() == 2);
  const Loaded alone(gptq_layer("b"), R"({"quant_method": "gptq"})");
  CHECK(recipe_text(both.set().tensors[1].main_recipe()) ==
        recipe_text(alone.set().tensors.at(0).main_recipe()));
}

TEST_CASE("a block size typed in quotes is the same block size") {
  const std::string size = GENERATE(R"([96, 96])", R"(["96", "96"])", R"("96x96")", "[96.0, 96]");
  const Loaded loaded(fp8_layer,
                      fmt::format(R"({{"quant_method": "fp8", "weight_block_size": {}}})", size));
  CHECK(loaded.set().tensors.at(0).main_recipe().block_rows == 96);
}

TEST_CASE("a setting that is not understood never becomes its default") {
  const auto refuses = [](const std::vector<TensorData>& tensors, std::string_view method,
                          const std::string& key, std::string_view value) {
    CAPTURE(key, value);
    const Loaded loaded(tensors,
                        fmt::format(R"({{"quant_method": "{}", "{}": {}}})", method, key, value));
    CHECK_THAT(loaded.errors(), has_substring(key));
  };
  for (const char* size :
       {"[96]", "96", R"("auto")", "[96, 96, 96]", "[96.5, 96]", "[0, 96]", R"({"r": 96})"})
    refuses(fp8_layer, "fp8", "weight_block_size", size);
  refuses(fp8_layer, "fp8", "block_size_out", "96");
  refuses(gptq_layer("p"), "gptq", "group_size", "[48]");
  refuses(gptq_layer("p"), "gptq", "desc_act", R"("yes")");
  refuses(gptq_layer("p"), "gptq", "checkpoint_format", "2");
  refuses(gptq_layer("p"), "auto-round", "packing_format", R"(["auto_round"])");
}

TEST_CASE("a suggested pairing is one word to a shell") {
  const Loaded loaded(
      {{"a'; rm x; '.my_scale", DType::F32, {1}}, {"a'; rm x; '.w", DType::F8_E4M3, {2, 2}}},
      "null");
  CHECK_THAT(loaded.errors(),
             has_substring(R"(--scale 'a'\''; rm x; '\''.w=a'\''; rm x; '\''.my_scale')"));
}

}  // namespace
}  // namespace unquant::test
