#include "commands/quantize/dense_update.h"

#include <array>

#include "base/text.h"
#include "commands/quantize/scales.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant::encode {
namespace {

/// Between equal types only a zero can be unchanged and still have other bits. Returns false if a
/// changed value is not finite. It has no branch, so that the compiler can vectorise it.
template <class Bits>
bool update_bits(const u8* values, u64 count, u8* stored, Bits infinity) {
  using Signed = std::make_signed_t<Bits>;
  constexpr Bits magnitude = std::numeric_limits<Signed>::max();
  Bits bad = 0;
  for (u64 i = 0; i < count; ++i) {
    const Bits x = load_unaligned<Bits>(values + i * sizeof(Bits));
    const Bits r = load_unaligned<Bits>(stored + i * sizeof(Bits));
    const auto limit = static_cast<Signed>(infinity - Bits{x != r});
    bad |= Bits{static_cast<Signed>(x & magnitude) > limit};
    const Bits result = static_cast<Bits>((x | r) & magnitude) == 0 ? r : x;
    std::memcpy(stored + i * sizeof(Bits), &result, sizeof result);
  }
  return bad == 0;
}

bool update_in_same_type(DType dtype, const u8* values, u64 count, u8* stored) {
  switch (dtype) {
    case DType::BF16: return update_bits<u16>(values, count, stored, 0x7F80);
    case DType::F16: return update_bits<u16>(values, count, stored, 0x7C00);
    case DType::F32: return update_bits<u32>(values, count, stored, infinity_bits);
    default: return update_bits<u64>(values, count, stored, u64{0x7FF} << 52);
  }
}

/// Few enough that all their forms stay in the first-level cache.
constexpr u64 block_values = 1024;

void update_block(const Weight& weight, const u8* values, u64 count, u8* stored) {
  const DType type = weight.recipe().codes().dtype;
  std::array<float, block_values> x;
  std::array<float, block_values> r;
  std::array<float, block_values> narrow;
  cast_floats(weight.dtype, values, count, DType::F32, x.data());
  cast_floats(type, stored, count, weight.dtype, narrow.data());
  cast_floats(weight.dtype, narrow.data(), count, DType::F32, r.data());

  for (u64 i = 0; i < count; ++i) {
    if (x[i] == r[i]) continue;
    if (!is_finite(x[i])) fail_not_finite(weight);
    if (type == DType::F64) {
      const double wide = x[i];
      std::memcpy(stored + i * sizeof wide, &wide, sizeof wide);
      continue;
    }
    with_output_type(type, [&]<class Type>(Type) {
      if (magnitude_of(x[i]) >= Type::overflow) {
        fail(Code::overflow, weight.dense_location(),
             "{} holds {}, which overflows {}, its type in the reference", quote(weight.name), x[i],
             dtype_name(type));
      }
      const auto bits = Type::round(x[i]);
      std::memcpy(stored + i * sizeof bits, &bits, sizeof bits);
    });
  }
}

}  // namespace

void update_dense(const Weight& weight, const u8* values, u64 count, u8* stored) {
  const DType type = weight.recipe().codes().dtype;
  if (type == weight.dtype) {
    if (!update_in_same_type(type, values, count, stored)) fail_not_finite(weight);
    return;
  }
  for (u64 done = 0; done < count; done += block_values) {
    update_block(weight, values + done * dtype_width(weight.dtype),
                 std::min(block_values, count - done), stored + done * dtype_width(type));
  }
}

}  // namespace unquant::encode
