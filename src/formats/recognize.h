// From a set's stored tensors to the dense tensors that they stand for.
#pragma once

#include <vector>

#include "formats/description.h"
#include "formats/recipe.h"

namespace unquant {

struct Recognition {
  std::vector<DenseTensor> tensors;  ///< By the file, then the offset, of their codes.

  /// Weights that cannot be decoded. Only the name and the parts of each are set.
  std::vector<DenseTensor> refused;
  std::vector<const StoredTensor*> dropped;

  // Of the whole model, so that a shard converted alone gets the same types.
  bool quantized = false;
  bool prefers_f16 = false;

  /// Each names the dense tensor that it is about, if it is about one.
  std::vector<Finding> findings;
};

/// Reads headers, configs and a few small descriptors, but no weights. Only failures of the
/// environment throw.
Recognition recognize(const WeightSet& weights, const Description& description,
                      const FormatOptions& options);

}  // namespace unquant
