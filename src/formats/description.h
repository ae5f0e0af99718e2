// What a checkpoint says about its own quantization, gathered from all the places it may say it.
#pragma once

#include <any>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <typeindex>
#include <vector>

#include "architecture/architecture.h"
#include "base/integers.h"
#include "base/text.h"
#include "checkpoint/weight_set.h"
#include "formats/family.h"
#include "schema/schema.h"

namespace unquant {

struct BlockSize {
  u64 rows;
  u64 columns;
  auto operator<=>(const BlockSize&) const = default;
};

/// A rule from --scale WEIGHT=SCALE that names a weight's scale. `*` is the same text on each side.
struct ScalePair {
  std::string weight;
  std::string scale;

  /// The name of the scale of the weight `name`, if this rule matches that weight.
  std::optional<std::string> scale_of(std::string_view name) const {
    return replace_stars(name, weight, scale);
  }
};

struct FormatOptions {
  std::optional<BlockSize> block_size;
  std::vector<ScalePair> pairs;
  bool detect = true;
  std::map<std::string, std::string, std::less<>> assumptions;

  /// Empty if nothing is assumed about `key`.
  std::string_view assumed(std::string_view key) const {
    const auto found = assumptions.find(key);
    return found == assumptions.end() ? std::string_view() : found->second;
  }
};

/// Which quantized layers must have a stored scale for their input.
enum class ActivationScales : u8 { unstated, all_or_none, all };

class Description {
 public:
  /// An object that holds quantization settings, and the file that it is in.
  struct Settings {
    const Json* json;
    std::string file;
  };

  Description(const WeightSet& set, Findings& findings);

  const WeightSet& weights;
  const Config& config;
  Metadata metadata;
  std::string model_type;
  const Architecture& architecture;
  std::string method;              ///< `quant_method` in lower case, or what stands for it.
  const Family* family = nullptr;  ///< The family that lists `method`.
  bool declared = false;           ///< A config says that the model is quantized.

  bool keeps_stored_names = false;  ///< The user has allowed foreign names.

  // Families fill in the rest, each from its own keys.

  bool stored_dense = false;  ///< The config says that the weights are dense all the same.
  bool partly_dense = false;  ///< The config says that some weights are dense.

  /// The file labels its layers one by one, so quantized and plain ones may mix.
  bool labels_layers = false;
  Json layer_labels;  ///< The layer labels that are in the header's metadata.

  std::vector<BlockSize> block_sizes;  ///< Of FP8 weights.
  std::string bad_block_size;          ///< "key is value", if one is stated but not understood.

  Json group_size;                 ///< The inputs that share an integer scale.
  bool group_size_varies = false;  ///< Some modules have their own.

  bool reciprocal_scales = false;  ///< FP8 weights are divided by their scales.
  bool says_mxfp4 = false;         ///< So bytes beside float scales are MXFP4, not integers.
  bool has_integer_weights = false;
  std::set<u64> fp4_groups;  ///< The NVFP4 group sizes that the config states.

  ActivationScales activation_scales = ActivationScales::unstated;
  bool quantizes_every_linear = false;  ///< Loaders assume so, unless the config exempts one.
  /// Loaders quantize even a head, or a kind of layer that is dense throughout, unless it is
  /// exempt.
  bool quantizes_by_class = false;

  /// Every object and file that describes the quantization, whole.
  std::span<const Settings> documents() const { return documents_; }

  /// What a family works out once for the whole set: a `T` made from this description.
  template <class T>
  const T& derived() const {
    std::any& slot = derived_[typeid(T)];
    if (!slot.has_value()) slot.emplace<T>(*this);
    return std::any_cast<const T&>(slot);
  }

  /// The objects that settings are looked up in, by priority.
  std::span<const Settings> settings() const { return settings_; }

  /// The first value in `settings()` that is not null, under either spelling of the key.
  const Json& setting(std::string_view key, std::string_view other_spelling = {}) const;

  /// A setting in lower case; empty if it is no string.
  std::string word(std::string_view key, std::string_view other_spelling = {}) const {
    return lowercase(setting(key, other_spelling).string());
  }

  bool has_settings_file(std::string_view name) const { return is_among(name, files_found_); }
  std::string_view metadata_value(std::string_view key) const;

  /// Whether the model, or one that it wraps, has this trait.
  bool has(bool Architecture::*trait) const;

  /// What transformers wants for this config. Null if its class is unknown.
  const std::shared_ptr<const Schema>& schema() const;

  /// Null for the many architectures that load experts under the names that quantizers give them.
  const ExpertLayout* expert_layout() const;

  /// Whether `module` is a GPT-2 style Conv1D, which quantizers transpose before packing.
  bool is_conv1d(std::string_view module) const;

  /// The file to name in a finding about the whole set.
  Location location() const;

  /// Notes `[rows, columns]`, or "RxC", as a block size.
  void add_block_size(std::string_view key, const Json& size);
  void add_block_size(std::string_view key, const Json& rows, const Json& columns);

 private:
  void find_settings();
  const Json* find_settings_file(const SettingsFile& kind, std::string& path) const;
  void find_method();

  std::vector<Settings> settings_;
  std::vector<Settings> documents_;
  mutable std::map<std::type_index, std::any> derived_;
  Names files_found_;
  mutable std::optional<std::shared_ptr<const Schema>> schema_;
  std::vector<const Architecture*> architectures_;  // Its own, and those of its parts.
};

// A setting that is stated but not understood must not become its default. So these return nothing
// only if `value` is null, and throw `Error` if it is of another kind than they read.

/// Also nothing for 0 and -1, which configs use for "none".
std::optional<u64> stated_count(const Json& value, std::string_view key);
std::optional<bool> stated_flag(const Json& value, std::string_view key);

/// In lower case; empty if it is not stated.
std::string stated_word(const Json& value, std::string_view key);

/// Whether a header's metadata key describes only the quantization.
bool is_quantizer_metadata(std::string_view key, const Metadata& metadata);

}  // namespace unquant
