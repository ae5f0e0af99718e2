// Reading one region of a weight, with its parameters, into the form that kernels take.
#pragma once

#include <span>

#include "kernels/decoder.h"
#include "tensor/grids.h"
#include "tensor/recipe.h"

namespace unquant {

// Decoding and encoding share these checks of the values that a format allows its parameters.

/// Throws `Error` to say that a parameter of the weight `name`, called `what`, breaks `rule`.
[[noreturn]] void refuse_parameter(const std::string& name, const Recipe& recipe,
                                   std::string_view what, float value, std::string_view rule);

/// Throws `Error` about the weight `name` unless all `values`, called `what`, are finite.
void check_finite(const std::string& name, const Recipe& recipe, std::span<const float> values,
                  std::string_view what);

/// Throws `Error` if a scale breaks the recipe's rule. Returns how many are zero where none should
/// be.
u64 check_scales(const std::string& name, const Recipe& recipe, std::span<const float> scales);

[[noreturn]] void fail_bad_block_scale(const std::string& name, const Recipe& recipe, float scale);

struct LoadedSlice {
  Slice slice;
  u64 row = 0;  ///< Where the slice starts in its stored matrix.
  u64 column = 0;
  u64 zero_scales = 0;
};

/// Whether slices of this recipe can point at its codes in the reader's batch.
bool leaves_codes_in_place(const Recipe& recipe, const RangeReader& reader, const Decoder& decoder);

/// Loads `region` into the decoder's next arena, except for data that the slice can point at in the
/// reader's batch or in `rows`. Throws `Error`, about the tensor `name`, on a bad scale or table,
/// before any kernel could act on it.
LoadedSlice load_slice(const std::string& name, const Recipe& recipe, const Region& region,
                       RangeReader& reader, RowMap& rows, Decoder& decoder);

}  // namespace unquant
