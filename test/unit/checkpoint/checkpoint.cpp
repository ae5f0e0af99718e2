// Opening a checkpoint asks only its store. None of these paths exists on disk.
#include <ranges>

#include "checkpoint/checkpoint.h"
#include "support/catch.h"
#include "support/memory_store.h"

namespace unquant::test {
namespace {

std::string shard(const std::string& name) { return shard_of({{name, DType::F32, {2}}}); }

Checkpoint open(std::map<Path, std::string> files, const Path& source, Findings& findings) {
  static constexpr std::array<std::string_view, 1> quantizer_files{"quantizer.json"};
  SourceOptions options;
  options.store = std::make_shared<MemoryStore>(std::move(files));
  options.quantizer_files = quantizer_files;
  return open_checkpoint(source, options, findings);
}

const std::map<Path, std::string> sharded{
    {"/m/model-00001-of-00002.safetensors", shard("a")},
    {"/m/model-00002-of-00002.safetensors", shard("b")},
    {"/m/model.safetensors.index.json", R"({"metadata": {}, "weight_map": {
        "a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}})"},
    {"/m/config.json", R"({"model_type": "llama"})"},
    {"/m/quantizer.json", "{}"},
    {"/m/code/model.py", ""},
    {"/m/original/model.safetensors", shard("a")},
};

TEST_CASE("a folder in a store is sorted into weights, side files and the rest") {
  Findings findings;
  const Checkpoint checkpoint = open(sharded, "/m", findings);
  CHECK_FALSE(findings.failed());
  REQUIRE(checkpoint.sets.size() == 1);
  const WeightSet& set = checkpoint.sets.front();
  CHECK(set.own_count == 2);
  CHECK(set.config.model["model_type"].string() == "llama");
  CHECK(set.config.quantizer_files.size() == 1);
  const auto names = std::views::keys(checkpoint.side_files.all());
  CHECK(std::vector(names.begin(), names.end()) ==
        std::vector<Path>{"code/model.py", "config.json"});
  CHECK(checkpoint.left_behind == std::vector<Path>{"original/", "quantizer.json"});
}

TEST_CASE("one shard in a store finds its neighbours through the index") {
  Findings findings;
  const Checkpoint checkpoint = open(sharded, "/m/model-00002-of-00002.safetensors", findings);
  const WeightSet& set = checkpoint.sets.at(0);
  REQUIRE(set.find("a"));
  CHECK_FALSE(set.owns(*set.find("a")));
  CHECK(set.owns(*set.find("b")));
}

TEST_CASE("a shard that a store lacks is reported") {
  auto files = sharded;
  files.erase("/m/model-00001-of-00002.safetensors");
  Findings findings;
  open(files, "/m", findings);
  CHECK(findings.all().back().code == Code::missing_shard);
}

TEST_CASE("an adapter beside a model goes with it, since loaders apply it") {
  auto files = sharded;
  if (GENERATE(true, false)) files.erase("/m/model.safetensors.index.json");
  files["/m/adapter_model.safetensors"] = shard("lora_A");
  files["/m/adapter_config.json"] = "{}";
  Findings findings;
  const Checkpoint checkpoint = open(files, "/m", findings);
  REQUIRE(checkpoint.sets.size() == 1);
  CHECK(checkpoint.sets.front().own_count == 2);
  CHECK(checkpoint.side_files.has("adapter_config.json"));
  CHECK(checkpoint.side_files.has("adapter_model.safetensors"));

  Findings gate({.purpose = Policy::Purpose::validate, .strict = true});
  CHECK(open(files, "/m", gate).sets.size() == 2);
  CHECK_FALSE(gate.failed());
}

}  // namespace
}  // namespace unquant::test
