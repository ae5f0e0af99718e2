// Editing a config by position does to its text what the same edit would do to its tree.
#include <algorithm>

#include "checkpoint/config_edit.h"
#include "core/finding.h"
#include "core/json.h"
#include "core/text.h"
#include "require.h"

namespace unquant {
namespace {

bool is_edit_of(const Json& after, const Json& before) {
  size_t kept = 0;
  for (const auto& [key, value] : before.members()) {
    if (is_one_of(key,
                  {"quantization_config", "compression_config", "quantization", "expert_dtype"})) {
      continue;
    }
    ++kept;
    const bool retyped =
        is_one_of(key, {"dtype", "torch_dtype"}) && after[key].string() == "float16";
    if (!after.has(key) || !(retyped || is_edit_of(after[key], value))) return false;
  }
  return after.members().size() == kept && after.boolean() == before.boolean() &&
         after.number() == before.number() && after.string() == before.string() &&
         std::ranges::equal(after.items(), before.items(), is_edit_of);
}

void check_config(const std::string& text) {
  Json before;
  try {
    before = Json::parse(text, "fuzz.json");
  } catch (const Error&) {
    return;
  }
  const ConfigEdit edit{DType::F16};
  const std::string edited = edit_config(text, edit);
  require(is_edit_of(Json::parse(edited, "edited.json"), before), "only the named keys change");
  require(edit_config(edited, edit) == edited, "a second edit changes nothing");
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  unquant::check_config(std::string(data, size));
  return 0;
}
