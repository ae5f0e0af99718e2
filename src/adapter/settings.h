// adapter_config.json, as far as it bears on a merge. peft's `LoraConfig` defines it.
#pragma once

#include <map>
#include <set>

#include "base/finding.h"
#include "base/json.h"
#include "base/patterns.h"
#include "checkpoint/file_names.h"

namespace unquant {

using NameEndings = std::set<std::string, std::less<>>;

/// Whether `name`, or the rest of it after some dot, is one of `endings`. peft lists targets so.
bool has_ending_in(std::string_view name, const NameEndings& endings);

/// A numeric setting, such as the rank, that name patterns may override for some layers.
class LayerSetting {
 public:
  /// A setting's config keys and valid values. `expected` describes those in error messages.
  struct Kind {
    std::string_view key;
    std::string_view patterns_key;
    bool (*is_valid)(const Json&);
    std::string_view expected;
  };

  LayerSetting(const Json& config, const Kind& kind, std::string file);

  /// The value of the first pattern that matches the last components of `layer`, else the default.
  double of(std::string_view layer) const;

 private:
  struct Pattern {
    std::string text;
    std::optional<Regex> regex;  ///< Nothing if the text has no special character but dots.
    double value;
  };

  bool matches(const Pattern& pattern, std::string_view layer) const;

  std::string file_;
  std::string_view patterns_key_;
  double default_;
  std::vector<Pattern> patterns_;  // In the file's order.
  PatternIndex index_;
};

LayerSetting rank_setting(const Json& config, const std::string& file);

class AdapterSettings {
 public:
  /// Throws `Error` about `file` for a setting that is not understood or cannot be merged.
  AdapterSettings(const Json& config, const std::string& file);

  struct Layer {
    u64 rank;
    double scale;
  };
  Layer layer(std::string_view name) const;

  /// Whether `target_parameters` names this parameter.
  bool targets(std::string_view parameter) const {
    return has_ending_in(parameter, target_parameters_);
  }

  /// Whether each expert's columns of B lie together, as some versions of Unsloth trained them, and
  /// not as peft has them. Nothing if Unsloth saved the adapter and did not say.
  std::optional<bool> is_grouped_by_expert(std::string_view parameter) const;

  /// Whether `modules_to_save` names the module, so that training changed a copy of it.
  bool trains_copy_of(std::string_view module) const;

  /// The rows of the module that `trainable_token_indices` names.
  std::span<const Json> trained_tokens(std::string_view module) const;

  bool trains_tokens() const { return trained_tokens_.is_set(); }

  bool use_dora;
  bool fan_in_fan_out;
  std::string_view auto_class;  ///< That of the adapter's task; empty if that adds no head.
  std::string base_class;       ///< The class that was trained, if peft has noted it.

 private:
  bool use_rslora_;
  LayerSetting rank_;
  LayerSetting alpha_;
  NameEndings target_parameters_;
  std::map<std::string, bool, std::less<>> grouped_;  // By a parameter's last component.
  bool saved_by_unsloth_;
  Json saved_modules_;
  Json trained_tokens_;
};

/// Reports unknown keys that are set, since one may turn on a new variant of LoRA that would be
/// merged wrongly as a plain one.
void report_unknown_settings(const Json& config, const std::string& file, Findings& findings);

}  // namespace unquant
