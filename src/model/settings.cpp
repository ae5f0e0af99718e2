#include "model/settings.h"

#include "base/text.h"
#include "schema/table.h"

namespace unquant {
namespace {

class SettingChecker {
 public:
  SettingChecker(const Config& config, bool is_quantized)
      : config_(config), is_quantized_(is_quantized) {}

  std::vector<Finding> run() {
    const Json& top = config_.model;
    // Other libraries keep configs of their own under the same file name.
    const bool is_of_transformers = top.has("model_type") || top.has("architectures") ||
                                    top.has("transformers_version") ||
                                    (top.has("vocab_size") && top.has("hidden_size"));
    if (!is_of_transformers || top.has("_class_name")) return {};
    is_custom_ = top["auto_map"].is_set();
    if (top["model_type"].string().empty() && !is_custom_)
      report(
          "there is no model_type, so the auto classes of transformers cannot build the model; "
          "restore it");
    if (!is_custom_) check_class(top);
    check_level(top, "");
    return std::move(findings_);
  }

 private:
  template <class... Args>
  void report(fmt::format_string<Args...> message, Args&&... args) {
    findings_.push_back(
        make_finding(Code::bad_setting, {config_.path}, message, std::forward<Args>(args)...));
  }

  /// transformers builds the class of the `model_type`, and servers that of `architectures`.
  void check_class(const Json& top) {
    const auto classes = top["architectures"].items();
    const std::string_view name = classes.empty() ? "" : classes.front().string();
    const std::string_view type = top["model_type"].string();
    const std::string_view wanted = schema_row("model", name)["config"].string();
    const std::string_view own_type = schema_row("config", wanted)["type"].string();
    const std::string_view built = schema_row("type", type)["config"].string();
    if (!name.ends_with("ForCausalLM") || own_type.empty() || type == own_type) return;
    // A later transformers may know more types.
    if (built.empty() ? lowercase(type) == own_type : built != wanted && !top.has("text_config"))
      report(
          "model_type is {}, but that of a {} is {}, so transformers does not build that class; "
          "correct one of the two",
          quote(type), name, quote(own_type));
  }

  void check_level(const Json& level, const std::string& path) {
    const char* key = level["dtype"].is_null() ? "torch_dtype" : "dtype";
    const auto types = table()["dtypes"].items();
    const std::string_view dtype = level[key].string();
    const bool is_usable = is_one_of(
        dtype, {"", "bfloat16", "float16", "half", "float32", "float", "float64", "double"});
    if (!dtype.empty() && std::ranges::count(types, dtype, &Json::string) == 0) {
      report("{}{} is {}, which torch does not have; write it as bfloat16, float16 or float32",
             path, key, quote(dtype));
    } else if (!is_usable && !is_quantized_) {  // A quantizer may choose the type itself.
      report("{}{} is {}, in which torch cannot build a model; write the type of the weights", path,
             key, quote(dtype));
    }

    // Custom code, and a later transformers, may have rope types and defaults of their own.
    const Json& type =
        schema_row("type", level["model_type"].otherwise(config_.model["model_type"]).string());
    if (!is_custom_ && !type.is_null()) {
      const char* rope = level["rope_scaling"].is_set() ? "rope_scaling" : "rope_parameters";
      check_numbers(level, path);
      check_rope(level[rope], path + rope);
      for (const auto& [layer_type, own] : level[rope].members())
        check_rope(own, fmt::format("{}{}.{}", path, rope, printable(layer_type)));
    }
    for (const auto& [name, part] : level.members()) {
      if (name.ends_with("_config") && (part.has("model_type") || name == "text_config"))
        check_level(part, fmt::format("{}{}.", path, printable(name)));
    }
  }

  /// The model's class takes these as they come, and then fails or computes NaN.
  void check_numbers(const Json& level, const std::string& path) {
    for (const auto& [key, value] : level.members()) {
      const bool is_wrong =
          key == "rope_theta"
              ? !value.string().empty() || (value.number() && *value.number() <= 0)
              : ends_with_any(key, {"_eps", "_epsilon"}) && value.number().value_or(0) < 0;
      if (is_wrong)
        report("{}{} is {}, so the model cannot run; it must be a number above 0", path,
               printable(key), value.text());
    }
  }

  void check_rope(const Json& rope, const std::string& path) {
    check_numbers(rope, path + '.');
    const std::string_view type = rope["rope_type"].otherwise(rope["type"]).string();
    if (type.empty() && rope.has("factor"))
      report(
          "{} has a factor but no rope_type, so the model does not scale its positions; add that",
          path);
    if (type.empty()) return;
    // Some configs call their longrope by older names.
    const Json& needed = table()["ropes"][rope.has("short_factor") ? "longrope" : type];
    if (needed.is_null())
      return report("{} has the type {}, which transformers does not know; correct it", path,
                    quote(type));
    std::vector<std::string> absent;
    for (const Json& key : needed.items()) {
      if (!rope.has(key.string())) absent.emplace_back(key.string());
    }
    if (!absent.empty())
      report("{} lacks {}, which the type {} needs, so the model does not load; add that", path,
             join(absent, " and "), quote(type));
  }

  static const Json& table() { return schema_row("about", "table"); }

  const Config& config_;
  bool is_quantized_;
  bool is_custom_ = false;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> find_bad_settings(const Config& config, bool is_quantized) {
  return SettingChecker(config, is_quantized).run();
}

}  // namespace unquant
