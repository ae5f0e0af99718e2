// A set's split experts, sorted into their blocks, and whether they can be put together.
#pragma once

#include <array>
#include <map>

#include "architecture/architecture.h"
#include "architecture/names.h"
#include "formats/recognize.h"

namespace unquant {

/// Null where a tensor is absent.
struct Expert {
  std::array<const OutputTensor*, 4> matrices{};  ///< By `Projection`.
  std::array<const OutputTensor*, 4> biases{};

  const OutputTensor* find(Projection projection, bool bias) const {
    return (bias ? biases : matrices)[static_cast<size_t>(projection)];
  }
};

struct ExpertBlocks {
  /// By block, then number. These point into the `Recognition`, or into `restored`.
  std::map<std::string_view, std::map<u64, Expert>> blocks;

  /// Biases that recognition dropped because they are zero, but that the stacks need.
  std::map<const StoredTensor*, OutputTensor> restored;

  /// Why the experts cannot be written in the layout; empty if they can.
  std::vector<Finding> faults;
};

ExpertBlocks find_expert_blocks(const Recognition& found, const ExpertLayout& layout,
                                const Description& about);

}  // namespace unquant
