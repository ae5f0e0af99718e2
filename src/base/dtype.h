// The types in which tensors are stored: those of single elements, and those of quantized blocks.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "base/integers.h"

namespace unquant {

// The element types of the safetensors format.

// clang-format off
enum class DType : u8 {
  F4, F6_E2M3, F6_E3M2,
  BOOL, U8, I8, F8_E5M2, F8_E4M3, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ,
  I16, U16, F16, BF16,
  I32, U32, F32,
  C64, F64, I64, U64,
};
// clang-format on

/// As headers spell it: "BF16".
std::string_view dtype_name(DType dtype);
std::optional<DType> dtype_from_name(std::string_view name);

/// As configs spell the three output types: "bfloat16".
std::string_view torch_name(DType dtype);

/// An output type as people spell it, in any case: "bf16", "half", "Float32".
std::optional<DType> parse_output_type(std::string_view text);

u32 dtype_bits(DType dtype);

/// Bytes per element; 1 for the types narrower than a byte.
u64 dtype_width(DType dtype);

constexpr bool is_fp8(DType dtype) {
  return dtype == DType::F8_E4M3 || dtype == DType::F8_E5M2 || dtype == DType::F8_E4M3FNUZ ||
         dtype == DType::F8_E5M2FNUZ;
}

/// The types that kernels write.
constexpr bool is_output_type(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16 || dtype == DType::F32;
}

constexpr bool is_dense_float(DType dtype) { return is_output_type(dtype) || dtype == DType::F64; }

constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::I8 || dtype == DType::I16 || dtype == DType::I32 || dtype == DType::I64;
}

constexpr bool is_integer(DType dtype) {
  return is_signed_integer(dtype) || dtype == DType::U8 || dtype == DType::U16 ||
         dtype == DType::U32 || dtype == DType::U64;
}

/// Element `index` of an array of integers or booleans, which need not be aligned.
i64 integer_at(DType dtype, const u8* data, u64 index);

// The types whose values are stored in blocks, each with its own scales.

/// The values are ggml's numbers for the types, which is how a file states them.
// clang-format off
enum class BlockKind : u32 {
  Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
  Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
  IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22,
  IQ4_XS = 23, IQ1_M = 29,
  TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42,
};
// clang-format on

struct BlockType {
  BlockKind kind;
  std::string_view name;
  u32 values;
  u32 bytes;
};

inline constexpr std::array block_types = std::to_array<BlockType>({
    {BlockKind::Q4_0, "Q4_0", 32, 18},        {BlockKind::Q4_1, "Q4_1", 32, 20},
    {BlockKind::Q5_0, "Q5_0", 32, 22},        {BlockKind::Q5_1, "Q5_1", 32, 24},
    {BlockKind::Q8_0, "Q8_0", 32, 34},        {BlockKind::Q1_0, "Q1_0", 128, 18},
    {BlockKind::Q2_0, "Q2_0", 64, 18},        {BlockKind::Q2_K, "Q2_K", 256, 84},
    {BlockKind::Q3_K, "Q3_K", 256, 110},      {BlockKind::Q4_K, "Q4_K", 256, 144},
    {BlockKind::Q5_K, "Q5_K", 256, 176},      {BlockKind::Q6_K, "Q6_K", 256, 210},
    {BlockKind::TQ1_0, "TQ1_0", 256, 54},     {BlockKind::TQ2_0, "TQ2_0", 256, 66},
    {BlockKind::IQ1_S, "IQ1_S", 256, 50},     {BlockKind::IQ1_M, "IQ1_M", 256, 56},
    {BlockKind::IQ2_XXS, "IQ2_XXS", 256, 66}, {BlockKind::IQ2_XS, "IQ2_XS", 256, 74},
    {BlockKind::IQ2_S, "IQ2_S", 256, 82},     {BlockKind::IQ3_XXS, "IQ3_XXS", 256, 98},
    {BlockKind::IQ3_S, "IQ3_S", 256, 110},    {BlockKind::IQ4_NL, "IQ4_NL", 32, 18},
    {BlockKind::IQ4_XS, "IQ4_XS", 256, 136},  {BlockKind::MXFP4, "MXFP4", 32, 17},
    {BlockKind::NVFP4, "NVFP4", 64, 36},
});

/// Null if no block type has this number.
constexpr const BlockType* find_block_type(u32 number) {
  for (const BlockType& type : block_types) {
    if (static_cast<u32>(type.kind) == number) return &type;
  }
  return nullptr;
}

}  // namespace unquant
