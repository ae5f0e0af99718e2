// Reading one region of a weight, with its parameters, into the form that kernels take.
#pragma once

#include "decode/decoder.h"
#include "recipe/group_tables.h"

namespace unquant {

struct LoadedSlice {
  Slice slice;
  u64 row = 0;  ///< Where the slice starts in its stored matrix.
  u64 column = 0;
  u64 zero_scales = 0;
};

/// Whether slices of this recipe can point at its codes in the reader's batch.
bool leaves_codes_in_place(const Recipe& recipe, const RangeReader& reader, const Decoder& decoder);

/// The slice lies in the decoder's next arena, but for what it can point at in the reader's batch
/// and in `rows`. Throws `Error`, about the tensor `name`, on a bad scale or table, before any
/// kernel could act on it.
LoadedSlice load_slice(const std::string& name, const Recipe& recipe, const Region& region,
                       RangeReader& reader, RowMap& rows, Decoder& decoder);

}  // namespace unquant
