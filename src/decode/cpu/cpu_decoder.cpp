#include "decode/cpu/cpu_decoder.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/finding.h"
#include "core/text.h"
#include "decode/cpu/simd.h"
#include "decode/reference/reference.h"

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
       u8* out)
      : target_(target), slice_(slice), whole_(whole), output_(output), out_(out) {}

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
    const Rect dense = oriented(part);
    const u64 width = dtype_width(output_.dtype);
    const Rect whole = oriented(whole_);
    const u64 pitch = whole.columns * width;
    u8* home = out_ + (dense.row - whole.row) * pitch + (dense.column - whole.column) * width;
    const bool contiguous = dense.rows == 1 || dense.columns == whole.columns;
    u8* to = contiguous ? home : scratch_.reserve(part.size() * width);

    Anomalies seen;
    if (!target_.decode(slice_, part, output_.dtype, to)) {
      if (part.size() > small) return in_parts(part);
      seen = decode_reference(slice_, part, output_, to);
    }
    const u64 row_bytes = dense.columns * width;
    for (u64 r = 0; !contiguous && r < dense.rows; ++r)
      std::memcpy(home + r * pitch, to + r * row_bytes, row_bytes);
    return seen;
  }

  Rect oriented(const Rect& rect) const { return slice_.transposed ? rect.transposed() : rect; }

  const SimdTarget& target_;
  const Slice& slice_;
  Rect whole_;
  Output output_;
  u8* out_;
  Buffer scratch_;
};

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

 private:
  Arena arena_;
  Buffer out_;
  Decoded result_;
};

}  // namespace

std::string_view simd_name() { return active_target() ? active_target()->name : no_simd; }

Anomalies decode_on_cpu(const Slice& slice, const Rect& rect, const Output& output, void* out) {
  const SimdTarget* target = active_target();
  if (!target) return decode_reference(slice, rect, output, out);
  if (target->decode(slice, rect, output.dtype, out)) return {};
  return Redo(*target, slice, rect, output, static_cast<u8*>(out)).in_parts(rect);
}

Anomalies cast_floats(DType from, const void* values, u64 count, DType to, void* out) {
  const Slice slice{.coding = coding_of(from), .codes = static_cast<const u8*>(values)};
  return decode_on_cpu(slice, {0, 0, 1, count}, {to}, out);
}

std::unique_ptr<Decoder> make_cpu_decoder() { return std::make_unique<CpuDecoder>(); }

}  // namespace unquant
