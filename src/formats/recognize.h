// From a set's stored tensors to the dense tensors that they stand for.
#pragma once

#include <vector>

#include "formats/description.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// A weight that cannot be decoded.
struct RefusedWeight {
  std::string name;
  std::vector<const StoredTensor*> parts;  ///< Those that were found; the codes come first.

  u64 stored_bytes() const;
};

struct Recognition {
  std::vector<OutputTensor> tensors;   ///< By the file, then the offset, of their codes.
  std::vector<OutputTensor> borrowed;  ///< Those of the model's other shards, if one is the source.
  std::vector<RefusedWeight> refused;
  std::vector<const StoredTensor*> dropped;

  // Of the whole model, so that a shard converted alone gets the same types.
  bool quantized = false;
  bool prefers_f16 = false;
  bool self_describing = false;  ///< Its format needs no config.

  /// Each names the dense tensor that it is about, if it is about one.
  std::vector<Finding> findings;
};

/// Reads headers, configs and a few small descriptors, but no weights. Only failures of the
/// environment throw.
Recognition recognize(const Description& about, const FormatOptions& options);

}  // namespace unquant
