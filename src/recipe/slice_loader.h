// Reading one region of a weight, with its parameters, into the form that kernels take.
#pragma once

#include "decode/decoder.h"
#include "recipe/range_reader.h"

namespace unquant {

struct LoadedSlice {
  Slice slice;
  u64 row = 0;  ///< Where the slice starts in its stored matrix.
  u64 column = 0;
  u64 zero_scales = 0;
};

/// The slice lies in the decoder's next arena. Throws `Error`, about the tensor `name`, on a bad
/// scale or table, before any kernel could act on it.
LoadedSlice load_slice(const std::string& name, const Recipe& recipe, const Region& region,
                       RangeReader& reader, Decoder& decoder);

}  // namespace unquant
