// The JSON files beside a set of weights that describe it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/finding.h"
#include "core/json.h"
#include "io/system.h"

namespace unquant {

struct Config {
  std::string path;  ///< Of the model's config; empty if there is none.
  Json model;        ///< config.json, or params.json
  Json quantizer;    ///< quantize_config.json and its other names
  Json modelopt;     ///< hf_quant_config.json
  std::vector<Path> files;

  /// The model's own statement of its quantization, wherever it keeps it; else null.
  const Json& quantization() const;

  /// A quantization setting; a side file overrides the model's config, under either spelling.
  const Json& setting(std::string_view key, std::string_view other_spelling = {}) const;

  /// A model setting, from the top level or else from `text_config`.
  const Json& model_setting(std::string_view key) const;

  /// The outermost `dtype` or `torch_dtype`.
  std::optional<DType> dtype() const;
};

/// Reads the files in `folder` that describe the weights with this stem.
Config read_config_folder(const Path& folder, std::string_view stem, Findings& findings);

/// Reads the one file that the user named.
Config read_config_file(const Path& path, Findings& findings);

}  // namespace unquant
