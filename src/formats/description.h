// What a checkpoint says about its own quantization, gathered from all the places it may say it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/weight_set.h"
#include "core/text.h"

namespace unquant {

struct BlockSize {
  u64 rows;
  u64 columns;
  auto operator<=>(const BlockSize&) const = default;
};

struct ScalePair {
  std::string weight;  ///< One `*` on both sides stands for the same text.
  std::string scale;
};

/// What the user says about it.
struct FormatOptions {
  enum class GptqZeros : u8 { v1, v2 };
  enum class Nvfp4Layout : u8 { modelopt, comfy };

  std::optional<BlockSize> block_size;
  std::vector<ScalePair> pairs;
  bool detect = true;
  std::optional<GptqZeros> gptq;
  std::optional<Nvfp4Layout> nvfp4;
};

struct Description {
  Description(const WeightSet& weights, Findings& findings);

  const Config& config;
  Metadata metadata;
  std::string method;  ///< `quant_method` in lower case, or what stands for it.
  std::string model_type;
  bool declared = false;      ///< A config says that the model is quantized.
  bool stored_dense = false;  ///< It also says that the weights are stored dense all the same.
  bool partly_dense = false;  ///< It says so of some of them.
  bool comfy = false;         ///< ComfyUI's markers or metadata are present.
  Json comfy_layers;

  /// `model_type`, and those of the models that it wraps.
  std::vector<std::string_view> model_types;

  /// The `weights` settings of compressed-tensors' config groups.
  std::vector<const Json*> weight_schemes;

  /// The FP8 block sizes that the config states.
  std::vector<BlockSize> block_sizes;

  std::string_view metadata_value(std::string_view key) const;

  /// A setting in lower case; empty if it is no string.
  std::string word(std::string_view key, std::string_view other_spelling = {}) const {
    return lowercase(config.setting(key, other_spelling).string());
  }

  bool has_model_type(Words types) const;

  /// The `weight_schemes` for integers, or for floats, of one width or (0) of any.
  std::vector<const Json*> schemes_for(bool floats, u64 bits = 0) const;

  /// What ComfyUI's metadata says of module `prefix`; else null.
  const Json& comfy_layer(std::string_view prefix) const;

  /// Whether module `prefix` is a GPT-2 style Conv1D, which quantizers transpose before packing.
  bool is_conv1d(std::string_view prefix) const;
};

/// Whether a header's metadata key describes only the quantization.
bool is_quantizer_metadata(std::string_view key, const Metadata& metadata);

}  // namespace unquant
