// Editing a config by position does to its text what the same edit would do to its tree.
#include <algorithm>

#include "base/finding.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/config.h"

#include "require.h"

namespace unquant {
namespace {

bool is_edit_of(const Json& after, const Json& before, bool is_model_config) {
  is_model_config |= before.has("model_type");
  size_t kept = 0;
  for (const auto& [key, value] : before.members()) {
    const bool holds_quantization =
        is_one_of(key, {"quantization_config", "compression_config", "quantization"});
    if (holds_quantization && is_model_config) continue;
    // With duplicate keys, removing the last uncovers an earlier one.
    if (key == "quantization_config" && value.is_object() && !after[key].is_object()) {
      kept += after.has(key) ? 1 : 0;
      continue;
    }
    ++kept;
    const bool retyped = is_model_config && is_one_of(key, {"dtype", "torch_dtype"}) &&
                         after[key].string() == "float16";
    if (!after.has(key) || !(retyped || is_edit_of(after[key], value, key.ends_with("_config"))))
      return false;
  }
  return after.members().size() == kept && after.boolean() == before.boolean() &&
         after.number() == before.number() && after.string() == before.string() &&
         std::ranges::equal(after.items(), before.items(),
                            [](const Json& a, const Json& b) { return is_edit_of(a, b, false); });
}

void check_config(const std::string& text) {
  Json before;
  try {
    before = Json::parse(text, "fuzz.json");
  } catch (const Error&) {
    return;
  }
  const std::string_view body = without_mark(text);
  require(find_json_fault(body, [](std::string_view) { return true; }) == body.size(),
          "valid JSON has no fault");
  require(before.source() == body, "the tree remembers its text");
  require(Json::parse(before.on_one_line(), {}).members().size() == before.members().size(),
          "one line is JSON too");
  if (before.is_object())
    require(Json::parse(before.with("a", "7"), {})["a"].count() == 7U, "a member can be set");
  const ConfigEdit edit{DType::F16};
  const std::string edited = edit_config(before, edit);
  require(is_edit_of(Json::parse(edited, "edited.json"), before, true),
          "only the named keys change");
  require(edit_config(Json::parse(edited, {}), edit) == edited, "a second edit changes nothing");

  // Whatever it is grafted on, a config gives JSON.
  for (const std::string& dense :
       {edited, std::string("{}"), std::string(R"({"a":[{}],"text_config":1})")}) {
    Json::parse(graft_config(Json::parse(dense, {}), before, {}), "grafted.json");
    Json::parse(graft_config(before, Json::parse(dense, {}), {}), "grafted.json");
  }
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  unquant::check_config(std::string(data, size));
  return 0;
}
