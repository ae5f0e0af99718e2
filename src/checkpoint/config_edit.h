#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/dtype.h"

namespace unquant {

struct ConfigEdit {
  std::optional<DType> dtype;  ///< What `dtype` and `torch_dtype` become, if they change.
  bool keep_16_bit = false;    ///< Leaves those that already name a 16-bit type.
};

/// Removes the quantization keys at every level, and sets the types. Every other byte stays.
/// `text` must have passed `Json::parse`.
std::string edit_config(std::string_view text, const ConfigEdit& edit);

}  // namespace unquant
