// The strict check of a GGUF file's header. Whatever it returns lies inside the file.
//
//   "GGUF", u32 version, u64 tensor count, u64 key count
//   each key      string, u32 value type, value
//   each tensor   string, u32 rank, u64 sizes (innermost first), u32 type, u64 offset in the data
//   the data      starts on a multiple of `general.alignment`, and so does each tensor
//
// Numbers are little-endian, and a string is a u64 length and its bytes. Defined by
// ggml-org/llama.cpp, ggml/src/gguf.cpp.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/integers.h"
#include "container/safetensors.h"

namespace unquant {

// What a GGUF file says of its model.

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

inline constexpr std::string_view gguf_magic = "GGUF";

/// Of keys, and of tensors. The largest models have a few thousand.
inline constexpr u64 max_gguf_entries = 1'000'000;

struct GgufHeader {
  Header header;  ///< Its metadata is the text that is not under one of GGUF's own keys.
  GgufKeys keys;
  bool has_all_keys = false;
};

/// Reports every fault to `findings`, and returns the tensors that are sound.
GgufHeader read_gguf_header(const Input& file, Findings& findings);

}  // namespace unquant
