// The LoRA files of image and video models, which come without adapter_config.json.
//
//   kohya's sd-scripts, musubi-tuner   lora_unet_M.lora_down.weight, .lora_up.weight and .alpha,
//                                      where M has underscores for its dots; lora_te1_M and so on
//   diffusers                          transformer.M.lora_A.weight and .lora_B.weight; unet.M and
//                                      text_encoder.M; peft's config may be in the metadata
//   ai-toolkit                         the same, or diffusion_model.M
//
// A pair's scale is alpha / rank, and 1 where no alpha is stated. The sources are networks/lora.py
// of sd-scripts, and loaders/peft.py and utils/peft_utils.py of diffusers.
#pragma once

#include "adapter/adapter.h"
#include "adapter/base_names.h"

namespace unquant {

/// Whether a file is one, given that a config of peft's lies beside it or not.
bool is_image_lora(const Shard& weights, bool has_config);

/// Throws `Error` for a tensor that is no part of a plain LoRA.
Adapter read_image_lora(const Path& path, Shard weights);

/// The tensors of a base, by the names that such files give them.
class ImageLayers {
 public:
  explicit ImageLayers(BaseNames& base);

  /// The `leaf` of a module of `read_image_lora`. Throws `Error` unless exactly one tensor fits.
  BaseTensor& require(const std::string& module, std::string_view leaf,
                      const StoredTensor& wanted_by) const;

 private:
  std::multimap<std::string, BaseTensor*> tensors_;
};

}  // namespace unquant
