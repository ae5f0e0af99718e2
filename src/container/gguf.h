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

inline constexpr u64 usual_gguf_alignment = 32;

// clang-format off
enum class GgufValueType : u32 {
  uint8, int8, uint16, int16, uint32, int32, float32, boolean, string, array, uint64, int64, float64
};
// clang-format on

/// ggml's numbers for the types of tensors that are not in blocks.
inline constexpr std::pair<u32, DType> gguf_plain_types[]{
    {0, DType::F32},  {1, DType::F16},  {24, DType::I8},  {25, DType::I16},
    {26, DType::I32}, {27, DType::I64}, {28, DType::F64}, {30, DType::BF16}};

/// As llama-gguf-split names the parts of a model, whose numbers begin at 1.
std::string gguf_part_name(std::string_view stem, u64 number, u64 count,
                           std::string_view extension);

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
