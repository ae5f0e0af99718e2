#include "base/dtype.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/text.h"

namespace unquant {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

struct Traits {
  std::string_view name;
  u32 bits;
};

// In the order of the enumeration.
constexpr std::array<Traits, 22> traits{{
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
}};

}  // namespace

std::string_view dtype_name(DType dtype) { return traits[static_cast<size_t>(dtype)].name; }

std::optional<DType> dtype_from_name(std::string_view name) {
  for (size_t i = 0; i < traits.size(); ++i) {
    if (traits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string_view torch_name(DType dtype) {
  if (dtype == DType::BF16) return "bfloat16";
  return dtype == DType::F16 ? "float16" : "float32";
}

std::optional<DType> parse_output_type(std::string_view text) {
  const std::string name = lowercase(text);
  if (is_one_of(name, {"bf16", "bfloat16"})) return DType::BF16;
  if (is_one_of(name, {"fp16", "f16", "float16", "half"})) return DType::F16;
  if (is_one_of(name, {"fp32", "f32", "float32"})) return DType::F32;
  return std::nullopt;
}

u32 dtype_bits(DType dtype) { return traits[static_cast<size_t>(dtype)].bits; }

u64 dtype_width(DType dtype) { return ceil_div(dtype_bits(dtype), 8); }

i64 integer_at(DType dtype, const u8* data, u64 index) {
  const u64 width = dtype_width(dtype);
  u64 bits = 0;
  std::memcpy(&bits, data + index * width, width);
  if (!is_signed_integer(dtype)) return static_cast<i64>(bits);
  const u64 unused = 64 - 8 * width;
  return static_cast<i64>(bits << unused) >> unused;
}

}  // namespace unquant
