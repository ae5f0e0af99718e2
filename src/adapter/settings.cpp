#include "adapter/settings.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "formats/config_keys.h"

namespace unquant {
namespace {

bool is_rank(const Json& value) { return value.number() && value.count(); }

/// The bound keeps every scale finite in F32.
bool is_alpha(const Json& value) { return value.number() && std::abs(*value.number()) < 1e38; }

constexpr LayerSetting::Kind rank_kind{"r", "rank_pattern", is_rank, "a positive whole number"};
constexpr LayerSetting::Kind alpha_kind{"lora_alpha", "alpha_pattern", is_alpha, "a number"};

constexpr std::string_view unmergeable_keys[]{"alora_invocation_tokens",
                                              "layer_replication",
                                              "use_qalora",
                                              "use_bdlora",
                                              "arrow_config",
                                              "kasa_config"};

constexpr std::string_view read_keys[]{"peft_type",
                                       "r",
                                       "rank_pattern",
                                       "lora_alpha",
                                       "alpha_pattern",
                                       "use_rslora",
                                       "use_dora",
                                       "fan_in_fan_out",
                                       "init_lora_weights",
                                       "target_parameters",
                                       "trainable_token_indices",
                                       "modules_to_save",
                                       "task_type",
                                       "auto_mapping",
                                       "lora_B_layout",
                                       "unsloth_fused_expert_lora"};

/// Keys that only steer training, or that choose modules, which the tensors show in any case.
constexpr std::string_view harmless_keys[]{"peft_version",
                                           "base_model_name_or_path",
                                           "revision",
                                           "inference_mode",
                                           "target_modules",
                                           "exclude_modules",
                                           "layers_to_transform",
                                           "layers_pattern",
                                           "bias",
                                           "lora_bias",
                                           "lora_dropout",
                                           "ensure_weight_tying",
                                           "megatron_config",
                                           "megatron_core",
                                           "loftq_config",
                                           "eva_config",
                                           "corda_config",
                                           "astra_config",
                                           "lora_ga_config",
                                           "velora_config",
                                           "monteclora_config",
                                           "qalora_group_size",
                                           "runtime_config",
                                           "merge_weights",
                                           "lora_dtype",
                                           "lorap_lr_ratio",
                                           "lorap_emb_lr"};

[[noreturn]] void fail_setting(const std::string& file, std::string_view key, const Json& value,
                               std::string_view expected) {
  fail(Code::bad_adapter, {file}, "{} is {}, but must be {}", key,
       value.is_null() ? "missing" : value.text(), expected);
}

bool read_switch(const Json& config, std::string_view key, const std::string& file) {
  const Json& value = config[key];
  if (!value.is_null() && !value.boolean()) fail_setting(file, key, value, "true or false");
  return value.is_set();
}

/// Returns `config`, if it is that of a plain LoRA on an unchanged base.
const Json& mergeable(const Json& config, const std::string& file) {
  if (!config.is_object()) fail(Code::bad_adapter, {file}, "a config must be a JSON object");
  if (config["peft_type"].string() != "LORA")
    fail_setting(file, "peft_type", config["peft_type"], "'LORA'; no other kind can be merged");

  const Json& start = config["init_lora_weights"];
  if (!start.is_null() && !start.boolean() &&
      !is_one_of(lowercase(start.string()), {"gaussian", "eva", "orthogonal", "mica", "nora"})) {
    fail(Code::bad_adapter, {file},
         "init_lora_weights is {}, so the adapter may belong to a base that its initialisation "
         "changed; peft's save_pretrained makes a plain LoRA of PiSSA, OLoRA and CorDA, given "
         "path_initial_model_for_weight_conversion",
         start.text());
  }
  for (const std::string_view key : unmergeable_keys) {
    if (config[key].is_set()) {
      fail(Code::bad_adapter, {file}, "{} is {}, and such an adapter cannot be merged", key,
           config[key].text());
    }
  }
  return config;
}

/// Unsloth states the order of B's columns in up to four places, and the first one found wins.
std::map<std::string, bool, std::less<>> read_expert_orders(const Json& config,
                                                            const std::string& file) {
  constexpr std::string_view key = "lora_B_layout";
  std::map<std::string, bool, std::less<>> grouped;
  const auto read = [&](const std::string& parameter, const Json& order) {
    if (order.is_null() || grouped.contains(parameter)) return;
    if (!is_one_of(order.string(), {"rank_major", "grouped_by_expert"}))
      fail_setting(file, key, order, "'rank_major' or 'grouped_by_expert'");
    grouped.emplace(parameter, order.string() == "grouped_by_expert");
  };
  for (const Json* level : {&config, &config["auto_mapping"]}) {
    const Json& parameters = (*level)["unsloth_fused_expert_lora"]["parameters"];
    for (const char* parameter : {"gate_up_proj", "down_proj"})
      read(parameter, parameters[parameter][key].otherwise((*level)[key]));
  }
  return grouped;
}

/// The auto class that builds a model for one of peft's tasks, if that has a head to train.
std::string_view auto_class_for(std::string_view task) {
  if (task == "SEQ_CLS") return "AutoModelForSequenceClassification";
  if (task == "TOKEN_CLS") return "AutoModelForTokenClassification";
  return task == "QUESTION_ANS" ? "AutoModelForQuestionAnswering" : "";
}

/// Some initialisations write each layer's name as a pattern; matching those needs no regex.
bool is_plain_name(std::string_view pattern) {
  return pattern.find_first_of("\\^$*+?()[]{}|") == std::string_view::npos &&
         std::ranges::all_of(pattern, [](char c) { return c > ' ' && c <= '~'; });
}

}  // namespace

bool has_ending_in(std::string_view name, const NameEndings& endings) {
  while (!endings.contains(name)) {
    const size_t dot = name.find('.');
    if (dot == std::string_view::npos) return false;
    name.remove_prefix(dot + 1);
  }
  return true;
}

LayerSetting::LayerSetting(const Json& config, const Kind& kind, std::string file)
    : file_(std::move(file)), patterns_key_(kind.patterns_key) {
  const auto checked = [&](std::string_view key, const Json& value) {
    if (!kind.is_valid(value)) fail_setting(file_, key, value, kind.expected);
    return *value.number();
  };
  default_ = checked(kind.key, config[kind.key]);
  const Json& patterns = config[patterns_key_];
  if (patterns.is_set() && !patterns.is_object())
    fail_setting(file_, patterns_key_, patterns, "an object");

  for (const Json::Member* member : patterns.members_in_order()) {
    const auto& [text, value] = *member;
    if (&patterns[text] != &value) continue;  // A later member has the same key.
    Pattern pattern{text, {}, checked(fmt::format("{} of {}", quote(text), patterns_key_), value)};
    if (!is_plain_name(text)) pattern.regex.emplace(fmt::format(R"((.*\.)?({})$)", text));
    matches(pattern, "");  // Rejects a bad regex now, even if no layer ever reaches it.
    patterns_.push_back(std::move(pattern));
  }

  std::vector<PatternIndex::Pattern> indexed;
  indexed.reserve(patterns_.size());
  for (const Pattern& pattern : patterns_)
    indexed.push_back({pattern.text, PatternIndex::Syntax::regex});
  index_ = PatternIndex(indexed);
}

bool LayerSetting::matches(const Pattern& pattern, std::string_view layer) const {
  const std::string& text = pattern.text;
  if (!pattern.regex) {
    return layer.size() >= text.size() &&
           (layer.size() == text.size() || layer[layer.size() - text.size() - 1] == '.') &&
           std::equal(text.rbegin(), text.rend(), layer.rbegin(),
                      [](char wanted, char found) { return wanted == found || wanted == '.'; });
  }
  const std::optional<bool> result = pattern.regex->matches_start(layer);
  if (!result) {
    fail(Code::bad_adapter, {file_},
         "{} has the key {}, which is no regular expression, or one that takes too long to match",
         patterns_key_, quote(text));
  }
  return *result;
}

double LayerSetting::of(std::string_view layer) const {
  for (const size_t i : index_.candidates(layer)) {
    if (matches(patterns_[i], layer)) return patterns_[i].value;
  }
  return default_;
}

LayerSetting rank_setting(const Json& config, const std::string& file) {
  return {config, rank_kind, file};
}

AdapterSettings::AdapterSettings(const Json& config, const std::string& file)
    : use_dora(read_switch(mergeable(config, file), "use_dora", file)),
      fan_in_fan_out(read_switch(config, "fan_in_fan_out", file)),
      auto_class(auto_class_for(config["task_type"].string())),
      base_class(config["auto_mapping"]["base_model_class"].string()),
      use_rslora_(read_switch(config, "use_rslora", file)),
      rank_(rank_setting(config, file)),
      alpha_(config, alpha_kind, file),
      grouped_(read_expert_orders(config, file)),
      saved_by_unsloth_(config["auto_mapping"]["unsloth_fixed"].is_set()),
      saved_modules_(config["modules_to_save"]),
      trained_tokens_(config["trainable_token_indices"]) {
  const Json& targets = config["target_parameters"];
  for (const Json& target : targets.items()) target_parameters_.emplace(target.string());
  if ((targets.is_set() && !targets.is_array()) || target_parameters_.contains(""))
    fail_setting(file, "target_parameters", targets, "a list of names");
}

AdapterSettings::Layer AdapterSettings::layer(std::string_view name) const {
  const double rank = rank_.of(name);
  return {static_cast<u64>(rank), alpha_.of(name) / (use_rslora_ ? std::sqrt(rank) : rank)};
}

bool AdapterSettings::trains_copy_of(std::string_view module) const {
  return std::ranges::any_of(saved_modules_.items(),
                             [&](const Json& name) { return module.ends_with(name.string()); });
}

std::span<const Json> AdapterSettings::trained_tokens(std::string_view module) const {
  for (const auto& [name, tokens] : trained_tokens_.members()) {
    if (module.ends_with(name)) return tokens.items();
  }
  return trained_tokens_.items();
}

std::optional<bool> AdapterSettings::is_grouped_by_expert(std::string_view parameter) const {
  const auto stated = grouped_.find(last_component(parameter));
  if (stated != grouped_.end()) return stated->second;
  return saved_by_unsloth_ ? std::nullopt : std::optional(false);
}

void report_unknown_settings(const Json& config, const std::string& file, Findings& findings) {
  for (const auto& [key, value] : config.members()) {
    if (!value.is_set() || is_among(key, read_keys) || is_among(key, harmless_keys)) continue;
    findings.add(mild_if(
        !implies_layout(key) && !implies_values(key),
        make_finding(Code::unknown_option, {file},
                     "the key {} is unknown; if it bears on the weights, they are merged wrongly",
                     quote(key))));
  }
}

}  // namespace unquant
