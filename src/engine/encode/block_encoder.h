// Giving new values to blocks that carry their own scales. Each block stands alone, so there is
// nothing to survey: one with no changed value keeps its bytes, and any other is encoded afresh.
#pragma once

#include <array>

#include "kernels/blocks/encoders.h"
#include "kernels/encode/kernels.h"
#include "tensor/encoding.h"

namespace unquant::encode {

/// For one thread. `values` are in the weight's `dtype`, and make whole blocks. If the weight has a
/// reference, `blocks` begin as its bytes.
class BlockEncoder {
 public:
  BlockEncoder();

  /// Throws `Error` if a value is not finite, or too large for the blocks.
  Tally encode(const Encoding& weight, const u8* values, u64 count, u8* blocks);

  /// Adds what `encode` would do to the changed values.
  void sample(const Encoding& weight, const u8* values, u64 count, const u8* blocks,
              UpdateSample& sample);

 private:
  /// The values of one step, whose arrays stay in the first-level cache.
  static constexpr u64 run_values = 1024;
  static constexpr u64 most_run_bytes = 2 * run_values + code_padding;
  using Floats = std::array<float, run_values>;

  Tally encode_run(const Encoding& weight, const u8* values, u64 count, u8* blocks);
  void load_reference(const Encoding& weight, const u8* blocks, u64 count);
  /// Returns how many blocks it has replaced.
  u64 encode_changed(const Coding& coding, u64 count, u8* blocks);

  const BlockEncoders& kernels_;

  // As `Tally` names them.
  alignas(64) Floats x_;
  alignas(64) Floats y_;
  alignas(64) Floats r_;
  alignas(64) Floats unrounded_r_;
  alignas(64) Floats narrow_r_;  // Room for any type.
  std::array<u8, most_run_bytes> new_blocks_;
};

}  // namespace unquant::encode
