#include "checkpoint/file_names.h"

#include <fmt/format.h>

#include "support/catch.h"

namespace unquant {
namespace {

std::string parts(std::string_view name) {
  const auto parsed = parse_weights_name(name);
  if (!parsed) return "not weights";
  if (parsed->is_index) return fmt::format("{}|{}|index", parsed->stem, parsed->variant);
  return fmt::format("{}|{}|{}/{}", parsed->stem, parsed->variant, parsed->number, parsed->count);
}

}  // namespace

TEST_CASE("shard names") {
  CHECK(parts("model.safetensors") == "model||0/0");
  CHECK(parts("model-00001-of-000163.safetensors") == "model||1/163");
  CHECK(parts("model.fp16-00001-of-00002.safetensors") == "model|fp16|1/2");
  CHECK(parts("model-00001-of-00002.non_ema.safetensors") == "model|non_ema|1/2");
  CHECK(parts("lord-of-rings.safetensors") == "lord-of-rings||0/0");
  CHECK(parts("model.safetensors.part") == "not weights");
}

TEST_CASE("only a standard stem has variants") {
  CHECK(parts("flux.fp16.safetensors") == "flux.fp16||0/0");
  CHECK(parts("model.int8.safetensors") == "model.int8||0/0");
}

TEST_CASE("index names") {
  CHECK(parts("model.safetensors.index.json") == "model||index");
  CHECK(parts("model.safetensors.index.fp16.json") == "model|fp16|index");
  CHECK(parts("model.safetensors.fp16.index.json") == "model|fp16|index");
  CHECK(parts("pytorch_model.bin.index.json") == "not weights");
  CHECK(is_foreign_index("pytorch_model.bin.index.fp16.json"));
  CHECK_FALSE(is_foreign_index("search.index.json"));
}

TEST_CASE("output names are those that loaders look for") {
  CHECK(shard_name("model", "", 1, 1) == "model.safetensors");
  CHECK(shard_name("model", "bf16", 2, 12) == "model.bf16-00002-of-00012.safetensors");
  CHECK(index_name("model", "bf16") == "model.safetensors.index.bf16.json");
}

}  // namespace unquant
