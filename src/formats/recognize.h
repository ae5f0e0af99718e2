// Recognition maps a set's stored tensors to the dense tensors that they stand for.
#pragma once

#include <vector>

#include "formats/description.h"
#include "formats/weight.h"
#include "tensor/output_tensor.h"

namespace unquant {

// The next functions judge a tensor that no weight has claimed, by what families know of its name.

/// If `tensor` only makes sense as part of a quantized weight: the dense name of that weight.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor);

/// Whether `tensor` is used only to run the quantized model, so that dense weights do not need it.
bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor);

/// A weight that cannot be decoded.
struct RefusedWeight {
  std::string name;
  std::vector<const StoredTensor*> parts;  ///< Those that were found; the codes come first.

  u64 stored_bytes() const;
};

struct Recognition {
  std::vector<OutputTensor> tensors;   ///< By the file, then the offset, of their codes.
  std::vector<OutputTensor> borrowed;  ///< Tensors of other shards, if the source is one shard.
  std::vector<RefusedWeight> refused;
  std::vector<const StoredTensor*> dropped;

  // These flags describe the whole model, so that a shard converted alone gets the same types.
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
