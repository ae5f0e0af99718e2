// Applying a tensor's updates as it streams by. The base's values are gathered in F32 into a block
// of a few rows, all updates are made while that is in cache, and it is rounded once.
#pragma once

#include <functional>

#include "kernels/decoder.h"
#include "tensor/byte_ranges.h"
#include "tensor/factors.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// One worker's.
class Merger {
 public:
  /// Reads a range of a tensor apart from the stream, in order. DoRA needs that for the norm of a
  /// feature that does not lie within one block.
  using Visitor = std::function<void(u64 begin, std::span<const float> values)>;
  using SideReader = std::function<void(const OutputTensor&, Interval, const Visitor&)>;

  struct Limits {
    u64 ideal_units;
    u64 most_units;
    u64 forced_rows;  ///< If not 0, overrides both.
  };

  Merger(const Limits& limits, SideReader read_aside)
      : limits_(limits), read_aside_(std::move(read_aside)) {}

  /// Begins a block at the start of `range`, and returns where that ends.
  u64 start(const OutputTensor& tensor, Interval range);

  /// How many of the base's values the block still lacks.
  u64 missing() const { return block_.size() - filled_; }

  /// Takes the next `count` of them, and returns what is odd about those.
  Anomalies fill(DType dtype, const u8* values, u64 count);

  /// The merged block, valid until the next `start`. It counts only what the merge made overflow.
  Decoded finish(const Output& output);

 private:
  void hold_factors();
  void apply(size_t index);
  void rescale_rows(size_t index);
  void rescale_columns(size_t index);
  void read_before_rescaling(size_t index, Interval range, const Visitor& visit) const;
  float ratio(size_t index, u64 feature, double squares) const;
  Anomalies settle(const Output& output);

  std::span<float> sums() const { return {reinterpret_cast<float*>(sums_.data()), block_.size()}; }

  Limits limits_;
  SideReader read_aside_;
  const OutputTensor* tensor_ = nullptr;
  u64 width_ = 0;  // Of the tensor's rows.
  Rect block_;     // Whole rows of one matrix, or a piece of one row.
  u64 filled_ = 0;
  bool base_is_finite_ = true;
  Buffer sums_;
  Buffer out_;
  std::vector<float> base_;  // The block as it came, unless all of it is finite.

  std::vector<std::shared_ptr<Factors>> factors_;  // For each update.
  std::vector<std::shared_ptr<Factors>> spare_;    // Likely to be wanted again soon.

  /// For each update, the latest row that took several blocks, and its ratio.
  std::vector<std::pair<u64, float>> long_rows_;
};

}  // namespace unquant
