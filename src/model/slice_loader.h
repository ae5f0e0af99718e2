// Reading one piece of a tensor, with its parameters, into the form that kernels take.
#pragma once

#include "decode/decoder.h"
#include "model/pieces.h"

namespace unquant {

struct LoadedSlice {
  Slice slice;
  u64 row = 0;  ///< Where the slice starts in its stored matrix.
  u64 column = 0;
  u64 zero_scales = 0;
};

/// Throws `Error` on a bad scale or table, before any kernel could act on it.
LoadedSlice load_slice(const DenseTensor& tensor, const Piece& piece, Decoder& decoder);

}  // namespace unquant
