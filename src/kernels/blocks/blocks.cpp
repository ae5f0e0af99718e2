#include "kernels/blocks/blocks.h"

#include <cmath>

#include "kernels/blocks/layouts.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant {
namespace {

float block_value(const Slice& slice, u64 row, u64 column) {
  const Coding& coding = slice.coding;
  const u8* block =
      slice.codes + row * slice.pitch + column / coding.block_values * coding.bits / 8;
  auto [code, scale, bias] = blocks::terms_of(static_cast<BlockKind>(coding.block_type), block,
                                              static_cast<u32>(column % coding.block_values));
  if (slice.scales) scale *= *slice.scales;
  float value = code * scale;
  if (bias) value += *bias;
  if (slice.biases) value += *slice.biases;
  return value;
}

/// Every code is finite and so is every scale, so a value that is not has overflowed.
template <class Out>
float settle_overflow(float value, bool saturate, Anomalies& seen) {
  // Processors disagree on the sign of a NaN that arithmetic makes.
  if (is_nan(value)) value = float_of(quiet_nan_bits);
  ++seen.overflows;
  if (!is_finite(value)) ++seen.f32_overflows;
  return saturate ? std::copysign(float_of(Out::largest), value) : value;
}

/// `find` is given each block, and returns a scale of it that is not finite.
std::optional<float> search_blocks(const Slice& slice, const Rect& rect, const auto& find) {
  const u64 step = slice.coding.bits / 8;
  const u64 first = rect.column / slice.coding.block_values * step;
  const u64 end = packed_bytes(slice.coding, rect.column + rect.columns);
  for (u64 r = rect.row; r < rect.row + rect.rows; ++r) {
    const u8* row = slice.codes + r * slice.pitch;
    for (u64 at = first; at < end; at += step) {
      if (const std::optional<float> bad = find(row + at)) return bad;
    }
  }
  return std::nullopt;
}

std::optional<float> unless_finite_f16(u32 bits) {
  return (bits & 0x7C00) == 0x7C00 ? std::optional(f16_value(bits)) : std::nullopt;
}

}  // namespace

Anomalies decode_blocks(const Slice& slice, const Rect& rect, const Output& output, void* out) {
  static const BlockKernel kernel = block_kernel(simd_name());
  if (kernel && !slice.biases && kernel(slice, rect, output.dtype, out)) return {};
  return decode_blocks_plainly(slice, rect, output, out);
}

Anomalies decode_blocks_plainly(const Slice& slice, const Rect& rect, const Output& output,
                                void* out) {
  const u64 row_step = slice.transposed ? 1 : rect.columns;
  const u64 column_step = slice.transposed ? rect.rows : 1;
  return with_output_type(output.dtype, [&]<class Out>(Out) {
    Anomalies seen;
    auto* values = static_cast<typename Out::Bits*>(out);
    for (u64 r = 0; r < rect.rows; ++r) {
      for (u64 c = 0; c < rect.columns; ++c) {
        float value = block_value(slice, rect.row + r, rect.column + c);
        if (magnitude_of(value) >= Out::overflow)
          value = settle_overflow<Out>(value, output.saturate, seen);
        values[r * row_step + c * column_step] = Out::round(value);
      }
    }
    return seen;
  });
}

std::optional<float> find_bad_block_scale(const Slice& slice, const Rect& rect) {
  using blocks::short_at;
  const auto scale_at = [&](u32 offset) {
    return search_blocks(
        slice, rect, [=](const u8* block) { return unless_finite_f16(short_at(block + offset)); });
  };
  const auto scale_and_minimum_at = [&](u32 offset) {
    const std::optional<float> bad = scale_at(offset);
    return bad ? bad : scale_at(offset + 2);
  };
  const auto nan_if = [](bool bad) { return bad ? std::optional(NAN) : std::nullopt; };

  switch (static_cast<BlockKind>(slice.coding.block_type)) {
    case BlockKind::Q4_1:
    case BlockKind::Q5_1:
    case BlockKind::Q4_K:
    case BlockKind::Q5_K: return scale_and_minimum_at(0);
    case BlockKind::Q2_K: return scale_and_minimum_at(80);
    case BlockKind::Q3_K:
    case BlockKind::Q6_K:
    case BlockKind::TQ1_0:
    case BlockKind::TQ2_0: return scale_at(slice.coding.bits / 8 - 2);
    case BlockKind::IQ1_M:
      return search_blocks(slice, rect, [](const u8* block) {
        return unless_finite_f16(blocks::iq1_m_scale_bits(block));
      });
    case BlockKind::MXFP4:
      return search_blocks(slice, rect, [&](const u8* block) { return nan_if(block[0] == 255); });
    case BlockKind::NVFP4:
      // Only the seven bits of a NaN carry into the eighth.
      return search_blocks(slice, rect, [&](const u8* block) {
        return nan_if((((blocks::word_at(block) & 0x7F7F'7F7F) + 0x0101'0101) & 0x8080'8080) != 0);
      });
    default: return scale_at(0);
  }
}

}  // namespace unquant
