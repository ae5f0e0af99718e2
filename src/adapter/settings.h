// adapter_config.json, as far as it bears on a merge. peft's `LoraConfig` defines it.
#pragma once

#include "core/json.h"
#include "core/regex.h"

namespace unquant {

inline constexpr std::string_view adapter_config_name = "adapter_config.json";

/// A setting that has other values for the layers whose names match a pattern.
class LayerSetting {
 public:
  /// `is_valid` says which numbers it may have, and `expected` says so to the user.
  struct Kind {
    std::string_view key;
    std::string_view patterns_key;
    bool (*is_valid)(const Json&);
    std::string_view expected;
  };

  LayerSetting(const Json& config, const Kind& kind, std::string file);

  /// That of the first pattern that matches the end of `layer`, from a dot on, or else the default.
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
};

class AdapterSettings {
 public:
  /// Throws `Error` about `file` for a setting that is not understood or cannot be merged.
  AdapterSettings(const Json& config, const std::string& file);

  struct Layer {
    u64 rank;
    float scale;
  };
  Layer layer(std::string_view name) const;

  /// Whether `target_parameters` names this parameter.
  bool targets(std::string_view parameter) const;

  bool use_dora;
  bool fan_in_fan_out;

 private:
  bool use_rslora_;
  LayerSetting rank_;
  LayerSetting alpha_;
  std::vector<std::string> target_parameters_;
};

}  // namespace unquant
