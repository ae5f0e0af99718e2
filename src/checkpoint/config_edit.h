// Taking a quantization out of a config, and putting one in. Every other byte stays as it was.
//
// A *model config* is the top level, an object with a `model_type`, or one under a key that ends in
// `_config`.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/dtype.h"
#include "base/json.h"

namespace unquant {

struct ConfigEdit {
  std::optional<DType> dtype;  ///< What `dtype` and `torch_dtype` become, if they change.
  bool keep_16_bit = false;    ///< Leaves those that already name a 16-bit type.
  std::span<const std::string_view> removed_keys{};  ///< Besides those that hold the quantization.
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
