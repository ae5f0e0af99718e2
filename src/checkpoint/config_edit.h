// Editing a config as text, so that its order, spacing and numbers stay as their author left them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace unquant {

struct ConfigEdit {
  std::optional<DType> dtype;  ///< What `dtype` and `torch_dtype` become, if they change.
  bool keep_16_bit = false;    ///< Leaves those that already name a 16-bit type.
  std::span<const std::string_view> removed_keys{};  ///< Besides those that hold the quantization.
};

/// Removes the quantization keys from every model config in `text`, and sets its float types. A
/// model config is the top level, an object with a `model_type`, or one under a key that ends in
/// `_config`. A byte order mark goes too, since Python refuses it. Every other byte stays.
/// `text` must have passed `Json::parse`.
std::string edit_config(std::string_view text, const ConfigEdit& edit);

/// The members of one object, each with its value as it is spelled.
class ConfigMembers {
 public:
  /// `text` must have passed `Json::parse`, and be an object.
  explicit ConfigMembers(std::string_view text);

  /// Empty if there is no such member.
  std::string value_of(std::string_view key) const;
  void set(std::string_view key, std::string value);

  /// As a file of its own.
  std::string object_text() const;

 private:
  std::vector<std::pair<std::string, std::string>> members_;
};

}  // namespace unquant
