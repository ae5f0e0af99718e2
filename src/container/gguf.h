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

#include "container/container.h"

namespace unquant {

Container gguf_row();

inline constexpr std::string_view gguf_magic = "GGUF";

/// Of keys, and of tensors. The largest models have a few thousand.
inline constexpr u64 max_gguf_entries = 1'000'000;

struct GgufHeader {
  Header header;  ///< Its metadata is the text that is not under one of GGUF's own keys.
  ModelKeys keys;
  bool has_all_keys = false;
};

/// Reports every fault to `findings`, and returns the tensors that are sound.
GgufHeader read_gguf_header(const Input& file, Findings& findings);

}  // namespace unquant
