// Cutting a range of a dense tensor into rectangles of its codes.
#pragma once

#include "recipe/recipe.h"

namespace unquant {

/// Whole dense rows of one matrix, or part of one row: so its output is contiguous.
struct Region {
  u64 matrix = 0;
  Rect rect;  ///< In stored orientation.
};

/// The first region of units [begin, end), with at most `limit` of them.
Region first_region(const Recipe& recipe, u64 begin, u64 end, u64 limit);

/// Whether a slice has its own copy of its codes, or points at them in a batch.
enum class Codes : u8 { copied, in_place };

/// An estimate of the memory that loading `rect` takes, temporaries included.
u64 footprint(const Recipe& recipe, const Rect& rect, Codes codes);

/// The largest first region of [begin, end) whose footprint is within `budget`, or else the
/// smallest.
Region fitting_region(const Recipe& recipe, u64 begin, u64 end, u64 budget, Codes codes);

inline u64 dense_row_length(const Recipe& recipe) {
  return recipe.transposed ? recipe.rows : recipe.columns;
}

/// Whether a few dense rows need bytes from all over a stored tensor.
bool has_scattered_rows(const Recipe& recipe);

/// Transposing fewer rows than this at a time wastes most of each cache line that it reads.
inline constexpr u64 strip_rows = 32;

}  // namespace unquant
