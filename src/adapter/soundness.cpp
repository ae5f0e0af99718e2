#include "adapter/soundness.h"

#include <algorithm>

#include "adapter/adapter.h"
#include "model/selection.h"

namespace unquant {
namespace {

/// A name on the Hub is NAME or OWNER/NAME, of letters, digits and a few signs.
bool is_local_path(std::string_view name) {
  return starts_with_any(name, {"/", ".", "~"}) || contains_any(name, {"\\", ":", " "}) ||
         name.ends_with('/') || std::ranges::count(name, '/') > 1;
}

/// peft passes over such a name, and leaves that part of the adapter untrained.
bool is_wrapped(std::string_view name) {
  if (!contains(name, ".lora_")) return false;
  if (!name.starts_with(peft_prefix)) return true;
  name.remove_prefix(peft_prefix.size());
  // The name of the adapter in memory, usually "default", does not belong in a file.
  return starts_with_any(name, {peft_prefix, "module."}) ||
         contains_any(name, {".lora_A.default.", ".lora_B.default."}) ||
         std::ranges::any_of(split(name, '.'), is_wrapper_name);
}

/// `target_modules` is a list of the ends of names, or one regular expression for whole names.
class Targets {
 public:
  explicit Targets(const Json& config) {
    const Json& targets = config["target_modules"];
    for (const Json& target : targets.items()) endings_.emplace(target.string());
    if (!targets.string().empty()) expression_.emplace(fmt::format("(?:{})$", targets.string()));
    // peft then chooses by the model, or also adapts what is tied to a target.
    takes_any_ = !targets.is_set() || targets.string() == "all-linear" ||
                 config["target_parameters"].is_set() || config["ensure_weight_tying"].is_set();
  }

  bool take(std::string_view module) const {
    if (takes_any_) return true;
    if (expression_) return expression_->matches_start(module).value_or(true);
    return has_ending_in(module, endings_);
  }

 private:
  NameEndings endings_;
  std::optional<Regex> expression_;
  bool takes_any_;
};

/// Throws `Error` at the first fault, since one cause usually affects every pair.
void check_pairs(std::span<const OutputTensor> tensors, const Json& config,
                 const std::string& file) {
  const LayerSetting rank = rank_setting(config, file);
  const Targets targets(config);
  std::map<std::string_view, std::array<const OutputTensor*, 2>> pairs;
  for (const OutputTensor& tensor : tensors) {
    const std::string_view name = tensor.name;
    if (!ends_with_any(
            name, {".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B"}))
      continue;
    const size_t end = std::max(name.rfind(".lora_"), peft_prefix.size());
    pairs[name.substr(0, end).substr(peft_prefix.size())]
         [contains(name.substr(end), "_B") ? 1 : 0] = &tensor;
  }
  if (pairs.empty())
    fail(Code::bad_adapter, {file},
         "the adapter has no lora_A and lora_B; save it again from the trained model");

  for (const auto& [module, pair] : pairs) {
    const auto [a, b] = pair;
    if (!a || !b) {
      fail(Code::bad_adapter, (a ? a : b)->location(),
           "{} is half of a pair, whose {} is missing; save the adapter again",
           quote((a ? a : b)->name), a ? 'B' : 'A');
    }
    if (!targets.take(module)) {
      fail(Code::bad_adapter, a->location(),
           "target_modules does not name {}, so peft leaves its trained weights out; use the {} "
           "that was saved with them",
           quote(module), adapter_config_name);
    }
    // A parameter's pair has the rank once for each expert.
    const auto stated = static_cast<u64>(rank.of(module));
    const bool may_be_stack = config["target_parameters"].is_set();
    if (may_be_stack || a->shape.size() < 2 || b->shape.size() < 2 ||
        (a->shape[0] == stated && b->shape[1] == stated))
      continue;
    fail(Code::bad_adapter, a->location(),
         "{} is {} and its B is {}, but r is {}, so peft refuses them; use the {} that was saved "
         "with them",
         quote(a->name), shape_text(a->shape), shape_text(b->shape), stated, adapter_config_name);
  }
}

}  // namespace

void check_adapter(std::span<const OutputTensor> tensors, const Json& config,
                   const std::string& file, Findings& findings) {
  if (const std::string_view base = config["base_model_name_or_path"].string();
      is_local_path(base)) {
    findings.add(Code::local_base, {file},
                 "base_model_name_or_path is {}, a path that other machines do not have; set it to "
                 "the base's name on the Hub",
                 quote(base));
  }
  const auto wrapped = std::ranges::find_if(tensors, is_wrapped, &OutputTensor::name);
  try {
    if (!config["peft_type"].is_set()) {
      fail(Code::bad_adapter, {file},
           "there is no peft_type, so peft cannot load it; save the adapter again");
    } else if (tensors.empty()) {
      fail(Code::bad_adapter, {file},
           "the adapter has no tensors; gather a sharded model before saving it");
    } else if (wrapped != tensors.end()) {
      findings.add(Code::wrapper_prefix, wrapped->location(),
                   "peft finds no place for names such as {}, and leaves the adapter untrained; "
                   "unwrap the model, and call its save_pretrained",
                   quote(wrapped->name));
    } else if (config["peft_type"].string() == "LORA") {
      check_pairs(tensors, config, file);
    }
  } catch (const Error& error) {
    findings.add(error.finding());
  }
}

}  // namespace unquant
