// The element types of the safetensors format.
#pragma once

#include <optional>
#include <string_view>

#include "base/integers.h"

namespace unquant {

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

constexpr bool is_dense_float(DType dtype) {
  return dtype == DType::F16 || dtype == DType::BF16 || dtype == DType::F32 || dtype == DType::F64;
}

constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::I8 || dtype == DType::I16 || dtype == DType::I32 || dtype == DType::I64;
}

constexpr bool is_integer(DType dtype) {
  return is_signed_integer(dtype) || dtype == DType::U8 || dtype == DType::U16 ||
         dtype == DType::U32 || dtype == DType::U64;
}

/// Element `index` of an array of integers or booleans, which need not be aligned.
i64 integer_at(DType dtype, const u8* data, u64 index);

}  // namespace unquant
