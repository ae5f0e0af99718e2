// Deciding which stored bytes are read together. Nothing here reads any.
#pragma once

#include "stream/view.h"

namespace unquant {

struct BatchPlan {
  BatchLayout layout;  ///< Empty if not even a few values' bytes would fit.
  Position end;
};

/// The batch that starts at `begin`: about `ideal_bytes`, and never over `most_bytes`.
///
/// Each output row of a transposed matrix takes a little from all of its stored rows. So such a
/// matrix is in one batch if it fits, and else is read in passes, as few as possible.
BatchPlan plan_batch(const ViewList& list, Position begin, const ReadLimits& limits,
                     u64 ideal_bytes, u64 most_bytes);

/// The memory that a batch needs for a whole matrix of each segment; 0 unless one is transposed.
u64 whole_matrix_bytes(const Band& band);

}  // namespace unquant
