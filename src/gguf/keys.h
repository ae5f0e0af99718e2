// What a GGUF file says of its model.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/integers.h"

namespace unquant {

/// Of the long arrays, which are most of a header, only the tokens are kept.
struct GgufKeys {
  struct Value {
    std::optional<i64> integer;
    std::optional<double> number;     ///< Whole or not.
    std::optional<std::string> text;  ///< Only of a chat template or a kind of rope scaling.
    std::optional<std::vector<i64>> integers;  ///< An array that is no longer than a shape.
  };

  std::string architecture;  ///< Empty if it is not stated.
  std::map<std::string, Value, std::less<>> values;
  std::string token_texts;      ///< Back to back.
  std::vector<u32> token_ends;  ///< In `token_texts`, by id.

  std::optional<std::string_view> token(u64 id) const {
    if (id >= token_ends.size()) return std::nullopt;
    const u32 begin = id == 0 ? 0 : token_ends[id - 1];
    return std::string_view(token_texts).substr(begin, token_ends[id] - begin);
  }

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
