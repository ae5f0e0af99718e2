// No config makes the interpreter of schemas crash or run for long, whichever class it names.
#include <fuzzer/FuzzedDataProvider.h>

#include "base/text.h"
#include "model/conformance.h"
#include "model/settings.h"
#include "require.h"
#include "schema/table.h"

namespace unquant {
namespace {

constexpr std::string_view odd_values[]{
    "0",    "1",    "3",     "-1",    "0.5",    "1e300",      "9007199254740992",
    "null", "true", "false", R"("")", "[1, 2]", "[[], null]", R"({"model_type": "llava"})"};

std::vector<std::string_view> class_names() {
  std::vector<std::string_view> names;
  for (std::string_view line : split(schema_table, '\n')) {
    if (!line.starts_with("model ")) continue;
    line.remove_prefix(line.find(' ') + 1);
    names.push_back(line.substr(0, line.find(' ')));
  }
  return names;
}

/// A few of the class's own keys have odd values, and the rest of the input is more members.
std::string config_from(FuzzedDataProvider& input) {
  static const std::vector<std::string_view> names = class_names();
  const std::string_view name = names[input.ConsumeIntegralInRange<size_t>(0, names.size() - 1)];
  const Json& row = schema_row("config", schema_row("model", name)["config"].string());
  std::string text = name.starts_with("diffusers.")
                         ? fmt::format(R"({{"_class_name": "{}")", last_component(name))
                         : fmt::format(R"({{"architectures": ["{}"], "model_type": "{}")", name,
                                       row["type"].string());
  const auto fields = row["fields"].members();
  while (!fields.empty() && input.ConsumeBool()) {
    const auto& field = fields[input.ConsumeIntegralInRange<size_t>(0, fields.size() - 1)];
    text += fmt::format(R"(, "{}": {})", field.first, input.PickValueInArray(odd_values));
  }
  return text + input.ConsumeRemainingBytesAsString() + "}";
}

void check_schema(FuzzedDataProvider& input) {
  Config config;
  try {
    config.model = Json::parse(config_from(input), {});
  } catch (const Error&) {
    return;
  }
  find_bad_settings(config, false);
  const auto schema = Schema::of(config.model, 0);
  if (!schema) return;
  for (const WantedTensor& tensor : schema->tensors) {
    require(schema->find(tensor.name) == &tensor, "no two tensors share a name");
    require(schema->tensors.at(tensor.tie).tie == tensor.tie, "a tie has one first tensor");
  }
  if (!schema->tensors.empty()) schema->place_of(schema->tensors.back().name);
  Conformance(*schema, {}).findings(config.model, false);
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const unquant::u8* data, size_t size) {
  FuzzedDataProvider input(data, size);
  unquant::check_schema(input);
  return 0;
}
