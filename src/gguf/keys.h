// What a GGUF file says of its model.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/integers.h"

namespace unquant {

/// Only whole numbers are kept. A tokenizer, which is most of a header, is checked and passed over.
struct GgufKeys {
  struct Value {
    std::optional<i64> integer;
    std::optional<std::vector<i64>> integers;  ///< An array that is no longer than a shape.
  };

  std::string architecture;  ///< Empty if it is not stated.
  std::map<std::string, Value, std::less<>> values;

  /// Null if there is no such key.
  const Value* find(std::string_view key) const {
    const auto found = values.find(key);
    return found == values.end() ? nullptr : &found->second;
  }

  std::optional<i64> integer(std::string_view key) const {
    const Value* value = find(key);
    return value ? value->integer : std::nullopt;
  }
};

}  // namespace unquant
