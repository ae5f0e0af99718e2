// Recognition and some checks look into thousands of small tensors, one after another. Where each
// read costs a round trip, they are fetched beforehand, many at a time.
#pragma once

#include <functional>

#include "checkpoint/weight_set.h"

namespace unquant {

enum class TensorEnd : u8 { first, last };

/// How much of one end of a tensor will be read, if any. It may be more than the tensor has.
using BytesWanted = std::function<u64(const StoredTensor&)>;

/// Does nothing for files that are near.
void prefetch(const WeightSet& weights, const BytesWanted& bytes_wanted,
              TensorEnd end = TensorEnd::first);

}  // namespace unquant
