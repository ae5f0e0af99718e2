// Reading and editing the JSON files that describe a set of weights.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/finding.h"
#include "base/json.h"
#include "storage/store.h"

namespace unquant {

/// The names of the files in which quantizers keep their settings. The formats know them.
using QuantizerFiles = std::span<const std::string_view>;

struct Config {
  struct QuantizerFile {
    Path path;
    Json json;
  };

  std::string path{};  ///< Of the model's config; empty if there is none.
  Json model{};        ///< config.json, or params.json
  std::vector<QuantizerFile> quantizer_files{};
  bool named_by_user = false;  ///< By --config, so `model` may be a quantizer's file.
  std::vector<Path> files{};   ///< All that were read.

  /// Whether the config only lies beside the weights: it says how to decode them, but may describe
  /// a larger model.
  bool is_borrowed = false;

  /// The model's own statement of its quantization, wherever it keeps it; else null.
  const Json& quantization() const;

  /// A model setting, from the top level or else from `text_config`.
  const Json& model_setting(std::string_view key) const;

  /// The outermost `dtype` or `torch_dtype`.
  std::optional<DType> dtype() const;
};

/// Reads the files in `folder` that describe the weights with this stem.
Config read_config_folder(const Store& store, const Path& folder, std::string_view stem,
                          QuantizerFiles quantizer_files, Findings& findings);

/// Reads the one file that the user named.
Config read_config_file(const Store& store, const Path& path, Findings& findings);

// Removing quantization settings from a config, and adding them. All other bytes are preserved.
//
// A *model config* is the top level, an object with a `model_type`, or one under a key that ends in
// `_config`.

/// The text of `config` with a setting of its text model, which is written even if the config omits
/// it. One that `is_of_whole` is written at the top too.
std::string with_model_setting(const Json& config, std::string_view key, std::string_view value,
                               bool is_of_whole);

struct ConfigEdit {
  std::optional<DType> dtype;  ///< What `dtype` and `torch_dtype` become, if they change.
  bool keep_16_bit = false;    ///< Leaves either key alone if it names a 16-bit type.
  std::span<const std::string_view> removed_keys{};  ///< Removed along with the quantization keys.
};

/// The text of `config` with no quantization keys in any model config, and with its float types
/// set.
std::string edit_config(const Json& config, const ConfigEdit& edit);

/// The text of `dense` with the quantization keys, `dtype` and `torch_dtype` of `reference` in
/// place of its own, each at the level where `reference` has it. A result that equals `reference`
/// is given in that file's own spelling.
std::string graft_config(const Json& dense, const Json& reference,
                         std::span<const std::string_view> removed_keys);

}  // namespace unquant
