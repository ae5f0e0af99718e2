#include "engine/encode/scales.h"

#include <array>
#include <cmath>

#include "base/text.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "tensor/grids.h"

namespace unquant::encode {
namespace {

constexpr float least_block_scale = 0x1p-9F;
constexpr float most_block_scale = 448;

/// A global scale makes this of its weight's largest magnitude: the largest code under the largest
/// scale.
constexpr float two_level_top = 6 * most_block_scale;

/// Rounds to F32, F16 or BF16, but never to zero. Returns the value that is stored.
float store_positive(const Encoding& weight, const Parameter& parameter, float value, u8* to) {
  with_output_type(parameter.dtype, [&]<class Type>(Type) {
    if (magnitude_of(value) >= Type::overflow) {
      fail(Code::overflow, weight.dense_location(),
           "the values of {} need a scale of {}, which {} cannot hold as {}", quote(weight.name),
           value, quote(parameter.tensor->name), dtype_name(parameter.dtype));
    }
    const auto bits = std::max<typename Type::Bits>(Type::round(value), 1);
    std::memcpy(to, &bits, sizeof bits);
  });
  if (parameter.dtype == DType::F32) return load_unaligned<float>(to);
  return parameter.dtype == DType::F16 ? f16_value(load_unaligned<u16>(to))
                                       : bf16_value(load_unaligned<u16>(to));
}

/// The E8M0 code of the smallest p with peak <= bound * p, or with peak < bound * p. In F64 no F32
/// is subnormal, so the difference of the bits is that of the logarithms, which only needs rounding
/// up.
u8 covering_power(float peak, float bound, bool strictly) {
  constexpr int mantissa_bits = 52;
  const i64 distance = std::bit_cast<i64>(double{peak}) - std::bit_cast<i64>(double{bound});
  const i64 exponent = ((distance - (strictly ? 0 : 1)) >> mantissa_bits) + 1;
  return static_cast<u8>(std::clamp<i64>(exponent + 127, 0, 254));
}

/// Gives one weight's groups new scales.
class Fitter {
 public:
  Fitter(const Encoding& weight, float global)
      : weight_(weight),
        scheme_(weight.scheme),
        grid_(*weight.scales()),
        global_(global),
        divides_(weight.recipe().has(Role::scale_divisor)) {}

  /// Returns false if no scale can be large enough to promise that nothing is clipped.
  bool fit(float peak, u8* stored) const {
    if (scheme_.fit == Fit::two_level) return fit_under_global(peak, stored);
    if (scheme_.fit == Fit::ratio) {
      store_positive(weight_, grid_, peak / scheme_.alphabet.top, stored);
      return true;
    }
    const bool strictly = scheme_.fit == Fit::power_above;
    const u8 code = covering_power(peak, strictly ? scheme_.bound : scheme_.alphabet.top, strictly);
    if (grid_.dtype == DType::F8_E8M0) {
      *stored = code;
    } else {
      store_positive(weight_, grid_, e8m0_value(code), stored);
    }
    return true;
  }

  /// Makes up for a global scale that was widened from `old_global`. Returns false if the block
  /// scale is too small to be halved exactly.
  bool narrow(float old_global, u8* stored) const {
    const float wanted =
        e4m3_.value(*stored) * (divides_ ? global_ / old_global : old_global / global_);
    *stored = static_cast<u8>(e4m3_.nearest(wanted));
    return e4m3_.value(*stored) == wanted;
  }

 private:
  bool fit_under_global(float peak, u8* stored) const {
    const float top = scheme_.alphabet.top;
    const float scale = divides_ ? global_ * (peak / top) : peak / (top * global_);
    *stored =
        static_cast<u8>(e4m3_.nearest(std::clamp(scale, least_block_scale, most_block_scale)));
    return *stored != e4m3_.largest_code;
  }

  const Encoding& weight_;
  const Scheme& scheme_;
  const Parameter& grid_;
  float global_;
  bool divides_;
  Alphabet e4m3_ = float_alphabet(Element::e4m3);
};

}  // namespace

void fail_not_finite(const Encoding& weight) {
  unquant::fail_not_finite(*weight.sources.front().dense);
}

void read_scales(const Encoding& weight, const u8* stored, float global, std::span<float> scales) {
  widen(weight.scales()->dtype, stored, scales);
  if (weight.recipe().has(Role::scale_multiplier)) {
    for (float& scale : scales) scale *= global;
  } else if (weight.recipe().has(Role::scale_divisor)) {
    for (float& scale : scales) scale /= global;
  }
}

/// Integers step evenly, so their error grows as the values shrink, and this keeps it within 1.5
/// times that of a new scale. The steps of floats shrink with the values.
float shrunk_limit(const Alphabet& alphabet) {
  return alphabet.top * (alphabet.is_integer() ? 2.0F / 3 : 0.5F);
}

bool has_shrunk(const Alphabet& alphabet, u32 peak, u32 old_peak, float scale) {
  // REF's own values need not fill their range, and a group that is as it was keeps its scale.
  return peak != 0 && old_peak < infinity_bits &&
         float_of(peak) < shrunk_limit(alphabet) * std::abs(scale) &&
         float_of(peak) < (alphabet.is_integer() ? 0.75F : 0.5F) * float_of(old_peak);
}

u64 choose_scales(const Encoding& weight, const Surveys& surveys, std::span<const float> old_scales,
                  GlobalScales global, u8* stored, std::span<u8> treatments) {
  const Fitter fitter(weight, global.after);
  const u64 width = dtype_width(weight.scales()->dtype);
  const bool fresh = weight.mode == ScaleMode::fresh;
  const bool widened = !fresh && global.after != global.before;
  u64 refitted = 0;
  for (size_t i = 0; i < treatments.size(); ++i) {
    const u32 peak = surveys.peaks[i];
    if (peak >= infinity_bits) fail_not_finite(weight);
    const bool stays_exact = !widened || fitter.narrow(global.before, stored + i);
    treatments[i] = fresh || !stays_exact ? encode_all : 0;
    if (peak == 0) continue;
    if (treatments[i] == 0 && surveys.old_peaks[i] != 0 && surveys.outsiders[i] == 0 &&
        !has_shrunk(weight.scheme.alphabet, peak, surveys.old_peaks[i], old_scales[i]))
      continue;
    ++refitted;
    treatments[i] =
        fitter.fit(float_of(peak), stored + i * width) ? encode_all | ignore_clipping : encode_all;
  }
  return refitted;
}

std::vector<float> read_global_scales(const Encoding& weight, const RangeReader& reference) {
  const Parameter& parameter = *weight.global_scale();
  const StoredTensor& tensor = *parameter.tensor;
  const u64 count = parameter.matrices;
  const u64 pitch = tensor.bytes / count;
  std::vector<u8> bytes(tensor.bytes + code_padding);
  reference.copy(tensor_bytes(tensor, {0, tensor.bytes}), bytes.data());
  std::vector<float> globals(count);
  for (u64 i = 0; i < count; ++i) {
    widen(parameter.dtype, &bytes[i * pitch], {&globals[i], 1});
    if (!is_finite(globals[i]))
      fail(Code::bad_scale, tensor.location(), "the global scale {} is {}", quote(tensor.name),
           globals[i]);
  }
  return globals;
}

float fit_global_scale(const Encoding& weight, float peak) {
  const Parameter& parameter = *weight.global_scale();
  float value =
      parameter.role == Role::scale_divisor ? 1 / peak * two_level_top : peak / two_level_top;
  // A power of two leaves the source's values exact, if their own scales were powers of two. It
  // stays under 2^100, so that no scale that it divides becomes zero.
  if (weight.scheme.searches)
    value = e8m0_value(254 - std::max<u8>(covering_power(peak, searched_two_level_top, false), 27));
  std::array<u8, sizeof(float)> stored{};
  return store_positive(weight, parameter, value, stored.data());
}

float widen_global_scale(const Encoding& weight, float global, float peak) {
  const Parameter& parameter = *weight.global_scale();
  const bool divides = parameter.role == Role::scale_divisor;
  const auto clips = [&](float g) {
    return peak / (divides ? most_block_scale / g : most_block_scale * g) >
           weight.scheme.alphabet.high;
  };
  if (global <= 0 || !clips(global)) return global;
  while (clips(global)) global *= divides ? 0.5F : 2;
  std::array<u8, sizeof(float)> stored{};
  return store_positive(weight, parameter, global, stored.data());
}

std::vector<u8> store_global_scales(const Encoding& weight, std::span<const float> globals) {
  const Parameter& parameter = *weight.global_scale();
  std::vector<u8> bytes(parameter.tensor->bytes);
  with_output_type(parameter.dtype, [&]<class Type>(Type) {
    // A fused gate and up projection may have its scale twice.
    for (u64 i = 0; i < parameter.tensor->elements(); ++i) {
      const auto bits = Type::round(globals[i / parameter.columns]);
      std::memcpy(&bytes[i * sizeof bits], &bits, sizeof bits);
    }
  });
  return bytes;
}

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

using Block = std::array<float, block_values>;

float edited(Encoding::Edit edit, float x) {
  return edit == Encoding::Edit::plus_one ? x + 1 : static_cast<float>(-std::exp(double{x}));
}

/// The inverse of `edited`, as `convert` computes it.
float restored(Encoding::Edit edit, float stored) {
  return edit == Encoding::Edit::plus_one ? stored - 1
                                          : static_cast<float>(std::log(-double{stored}));
}

/// What converting the reference would give, rounded to the type of the new values.
void read_old_values(const Encoding& weight, const u8* stored, u64 count, Block& r) {
  const DType type = weight.recipe().codes().dtype;
  Block narrow;
  if (weight.edit == Encoding::Edit::none) {
    cast_floats(type, stored, count, weight.dtype, narrow.data());
  } else {
    cast_floats(type, stored, count, DType::F32, r.data());
    for (float& value : std::span(r).first(count)) value = restored(weight.edit, value);
    cast_floats(DType::F32, r.data(), count, weight.dtype, narrow.data());
  }
  cast_floats(weight.dtype, narrow.data(), count, DType::F32, r.data());
}

/// Throws `Error` unless a new value `x`, which is stored as `wanted`, fits `type`.
void check_fit(const Encoding& weight, float x, float wanted, DType type) {
  if (!is_finite(x)) fail_not_finite(weight);
  if (magnitude_of(wanted) <
      with_output_type(type, []<class Type>(Type) { return Type::overflow; }))
    return;
  fail(Code::overflow, weight.dense_location(),
       "{} holds {}, which overflows {}, its type in the reference", quote(weight.name), x,
       dtype_name(type));
}

template <class Bits>
void replace_changed(const Block& x, const Block& r, const void* wanted, u64 count, u8* stored) {
  for (u64 i = 0; i < count; ++i) {
    const auto before = load_unaligned<Bits>(stored + i * sizeof(Bits));
    const auto after = load_unaligned<Bits>(static_cast<const u8*>(wanted) + i * sizeof(Bits));
    const Bits bits = x[i] == r[i] ? before : after;
    std::memcpy(stored + i * sizeof bits, &bits, sizeof bits);
  }
}

void update_block(const Encoding& weight, const u8* values, u64 count, u8* stored) {
  const DType type = weight.recipe().codes().dtype;
  Block x;
  Block r;
  bool needs_check = cast_floats(weight.dtype, values, count, DType::F32, x.data()).any();
  weight.has_reference ? read_old_values(weight, stored, count, r) : r.fill(NAN);
  Block wanted = x;
  for (u64 i = 0; i < count && weight.edit != Encoding::Edit::none; ++i)
    wanted[i] = edited(weight.edit, x[i]);

  std::array<double, block_values> rounded;  // Room for any type.
  if (type == DType::F64) {
    std::copy_n(wanted.begin(), count, rounded.begin());
  } else {
    needs_check |= cast_floats(DType::F32, wanted.data(), count, type, rounded.data()).any();
  }
  for (u64 i = 0; i < count && needs_check; ++i) {
    if (x[i] != r[i]) check_fit(weight, x[i], wanted[i], type);
  }
  const u64 width = dtype_width(type);
  (width == 2   ? replace_changed<u16>
   : width == 4 ? replace_changed<u32>
                : replace_changed<u64>)(x, r, rounded.data(), count, stored);
}

}  // namespace

void update_dense(const Encoding& weight, const u8* values, u64 count, u8* stored) {
  const DType type = weight.recipe().codes().dtype;
  if (type == weight.dtype && weight.has_reference && weight.edit == Encoding::Edit::none) {
    if (!update_in_same_type(type, values, count, stored)) fail_not_finite(weight);
    return;
  }
  for (u64 done = 0; done < count; done += block_values) {
    update_block(weight, values + done * dtype_width(weight.dtype),
                 std::min(block_values, count - done), stored + done * dtype_width(type));
  }
}

}  // namespace unquant::encode
