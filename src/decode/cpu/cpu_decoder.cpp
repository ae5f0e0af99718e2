#include "decode/cpu/cpu_decoder.h"

#include <cstdlib>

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

class CpuDecoder final : public Decoder {
 public:
  size_t depth() const override { return 1; }

  Arena& next_arena(u64 bytes) override {
    arena_.reset(bytes);
    return arena_;
  }

  void submit(const Slab& slab, const Rect& rect, const Output& output) override {
    const u64 bytes = rect.size() * dtype_width(output.dtype);
    u8* out = out_.reserve(bytes);
    result_ = {{out, bytes}, decode_on_cpu(slab, rect, output, out)};
  }

  Decoded collect() override { return result_; }

 private:
  Arena arena_;
  Buffer out_;
  Decoded result_;
};

}  // namespace

std::string_view simd_name() { return active_target() ? active_target()->name : no_simd; }

Anomalies decode_on_cpu(const Slab& slab, const Rect& rect, const Output& output, void* out) {
  const SimdTarget* target = active_target();
  if (target && target->decode(slab, rect, output.dtype, out)) return {};
  return decode_reference(slab, rect, output, out);
}

Anomalies cast_floats(DType from, const void* values, u64 count, DType to, void* out) {
  const Slab slab{.coding = coding_of(from), .codes = static_cast<const u8*>(values)};
  return decode_on_cpu(slab, {0, 0, 1, count}, {to}, out);
}

std::unique_ptr<Decoder> make_cpu_decoder() { return std::make_unique<CpuDecoder>(); }

}  // namespace unquant
