#include "kernels/cpu/cpu_decoder.h"

#include <algorithm>
#include <cstdlib>

#include "base/finding.h"
#include "base/text.h"
#include "kernels/blocks/blocks.h"
#include "kernels/cpu/simd.h"
#include "kernels/floats.h"
#include "kernels/reference.h"

namespace unquant {
namespace {

constexpr std::string_view no_simd = "scalar";

const SimdTarget* choose_target() {
  const char* setting = std::getenv("UNQUANT_SIMD");
  const std::string wanted = lowercase(setting ? setting : "");
  std::string choices;
  for (const SimdTarget& target : simd_targets()) {
    if (wanted.empty() || wanted == target.name) return &target;
    choices += fmt::format("{}, ", target.name);
  }
  if (wanted.empty() || wanted == no_simd) return nullptr;
  fail(Code::device_failed, {}, "UNQUANT_SIMD is {}, but this processor runs only: {}{}",
       quote(wanted), choices, no_simd);
}

const SimdTarget* active_target() {
  static const SimdTarget* const target = choose_target();
  return target;
}

/// Decodes a rectangle again after a SIMD kernel met a value that is not finite in it.
///
/// Only the reference can settle such a value, and it is some twenty times slower. So the rectangle
/// is cut into parts, the kernel keeps those that it finds clean, and the rest are cut again.
class Redo {
 public:
  Redo(const SimdTarget& target, const Slice& slice, const Rect& whole, const Output& output,
       u8* out, u64 pitch)
      : target_(target),
        slice_(slice),
        whole_(output_rect(slice, whole)),
        output_(output),
        out_(out),
        pitch_(pitch) {}

  Anomalies in_parts(const Rect& rect) {
    Anomalies seen;
    const bool by_rows = rect.rows > 1;
    const u64 length = by_rows ? rect.rows : rect.columns;
    const u64 step = round_up(ceil_div(length, parts), by_rows ? 1 : widest_step);
    for (u64 done = 0; done < length; done += step) {
      Rect part = rect;
      (by_rows ? part.row : part.column) += done;
      (by_rows ? part.rows : part.columns) = std::min(step, length - done);
      seen += decode(part);
    }
    return seen;
  }

 private:
  static constexpr u64 parts = 32;
  static constexpr u64 widest_step = 32;  // Of any kernel; ragged parts would be decoded singly.
  static constexpr u64 small = 256;       // The reference does this many in about a microsecond.

  Anomalies decode(const Rect& part) {
    // Whole output rows, or a piece of one, can be decoded where they belong.
    const Rect dense = output_rect(slice_, part);
    const u64 width = dtype_width(output_.dtype);
    u8* home = out_ + ((dense.row - whole_.row) * pitch_ + dense.column - whole_.column) * width;
    const bool contiguous = dense.rows == 1 || dense.columns == pitch_;
    u8* to = contiguous ? home : scratch_.reserve(part.size() * width);

    Anomalies seen;
    if (!target_.decode(slice_, part, output_.dtype, to, dense.columns)) {
      if (part.size() > small) return in_parts(part);
      seen = decode_reference(slice_, part, output_, to);
    }
    if (!contiguous) copy_rows(to, dense, output_.dtype, home, pitch_);
    return seen;
  }

  const SimdTarget& target_;
  const Slice& slice_;
  Rect whole_;  // As it lies in the output.
  Output output_;
  u8* out_;
  u64 pitch_;
  Buffer scratch_;
};

Anomalies decode_by_simd(const SimdTarget& target, const Slice& slice, const Rect& rect,
                         const Output& output, u8* out, u64 pitch) {
  if (target.decode(slice, rect, output.dtype, out, pitch)) return {};
  return Redo(target, slice, rect, output, out, pitch).in_parts(rect);
}

class CpuDecoder final : public Decoder {
 public:
  size_t depth() const override { return 1; }
  bool reads_in_place() const override { return true; }

  Arena& next_arena(u64 bytes) override {
    arena_.reset(bytes);
    return arena_;
  }

  void submit(const Slice& slice, const Rect& rect, const Output& output) override {
    const u64 bytes = rect.size() * dtype_width(output.dtype);
    u8* out = out_.reserve(bytes);
    result_ = {{out, bytes}, decode_on_cpu(slice, rect, output, out)};
  }

  Decoded collect() override { return result_; }

  Anomalies decode_into(const Slice& slice, const Rect& rect, const Output& output, u8* out,
                        u64 pitch) override {
    if (!active_target() || slice.coding.packing == Packing::blocks)
      return Decoder::decode_into(slice, rect, output, out, pitch);
    return decode_by_simd(*active_target(), slice, rect, output, out, pitch);
  }

 private:
  Arena arena_;
  Buffer out_;
  Decoded result_;
};

/// A magnitude from `infinity` up carries into the sign bit when the rest of its range is added. So
/// one pass with no branch, which the compiler vectorises, clears nearly every chunk.
template <class Bits>
Anomalies count_from(Bits infinity, std::span<const u8> bytes) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  const auto magnitude = [&](size_t i) {
    return static_cast<Bits>(load_unaligned<Bits>(&bytes[i * sizeof(Bits)]) & ~sign);
  };
  const size_t count = bytes.size() / sizeof(Bits);
  Bits carries = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) carries |= static_cast<Bits>(magnitude(i) + (sign - infinity));

  Anomalies seen;
  for (size_t i = 0; (carries & sign) != 0 && i < count; ++i) {
    seen.nans += magnitude(i) > infinity ? 1 : 0;
    seen.infinities += magnitude(i) == infinity ? 1 : 0;
  }
  return seen;
}

}  // namespace

std::string_view simd_name() { return active_target() ? active_target()->name : no_simd; }

Anomalies decode_on_cpu(const Slice& slice, const Rect& rect, const Output& output, void* out) {
  if (slice.coding.packing == Packing::blocks) return decode_blocks(slice, rect, output, out);
  const SimdTarget* target = active_target();
  if (!target) return decode_reference(slice, rect, output, out);
  return decode_by_simd(*target, slice, rect, output, static_cast<u8*>(out),
                        output_rect(slice, rect).columns);
}

Anomalies count_non_finite(DType dtype, std::span<const u8> bytes) {
  switch (dtype) {
    case DType::BF16: return count_from<u16>(0x7F80, bytes);
    case DType::F16: return count_from<u16>(0x7C00, bytes);
    case DType::F32: return count_from<u32>(infinity_bits, bytes);
    case DType::F64: return count_from<u64>(u64{0x7FF} << 52, bytes);
    default: return {};
  }
}

Anomalies cast_floats(DType from, const void* values, u64 count, DType to, void* out) {
  const Slice slice{.coding = coding_of(from), .codes = static_cast<const u8*>(values)};
  return decode_on_cpu(slice, {0, 0, 1, count}, {to}, out);
}

std::unique_ptr<Decoder> make_cpu_decoder() { return std::make_unique<CpuDecoder>(); }

}  // namespace unquant
