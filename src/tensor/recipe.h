// How to decode one weight, as plain data. Code that takes a recipe need not know the format.
//
// A recipe names the stored tensor that holds the codes, says how they are packed, and lists the
// parameters that give them their values. It holds no code and no weights, so it can be compared,
// hashed, printed and checked, and be asked which bytes a part of the weight needs.
#pragma once

#include <bit>
#include <span>
#include <string>
#include <vector>

#include "container/safetensors.h"
#include "kernels/slice.h"

namespace unquant {

/// What a parameter does to the codes.
enum class Role : u8 {
  // Grids, with a cell for each block of codes: (value(code) - zero_point) * scale + bias.
  scale,
  zero_point,
  bias,

  // These make the scales from the stored ones.
  scale_multiplier,  ///< One value for each matrix.
  scale_divisor,     ///< One for each matrix. Multiplying by a reciprocal would round differently.
  first_scale_row,   ///< With `row_phase`: its last row is the first of the scales' grid.
  scale_codebook,    ///< The stored scales are bytes that index these 256 values,
  outer_scale,       ///< which are multiplied by one of these for each `block`, plus `constant`.
  group_step,        ///< One for each grid row: scale = f16(stored^2 * f16(step / 256)).

  codebook,       ///< The sixteen values of `Element::table`.
  row_groups,     ///< The grid row of each stored row, under `Packing::down_columns`.
  column_groups,  ///< The grid column of each stored column.
  group_widths,   ///< For each grid row: its bits and first row of words. Zero is mid-range.
  row_order,      ///< With `group_widths`: the position of each row among the packed ones.
  column_factor,  ///< Multiplies each stored column, after the grids.
  matrix_factor,  ///< One value for each matrix, which multiplies after the grids,
  matrix_factor_divisor,  ///< once it has been divided by this.
  row_divisor,            ///< Divides each stored row, last.
};

/// How a grid's cells lie in its tensor.
enum class Layout : u8 {
  rows,            ///< Row after row.
  swizzled,        ///< In tiles of 128 by 4 cells, as NVIDIA's tensor cores read block scales.
  packed_rows,     ///< Each row is a stream of fields.
  packed_columns,  ///< Each column is a stream of fields, in 32-bit words.
  flat_blocks,     ///< One value for each `block` codes, counted across the ends of rows.
  columns,         ///< Column after column.
};

/// What is done to a parameter's stored values.
enum class Transform : u8 {
  none,
  reciprocal,
  logarithm_of_negated,  ///< log(-x), in F64.
  unsigned_e5m3,         ///< Reads bytes as 5 bits of exponent and 3 of mantissa; 255 is NaN.
  plus_one_in_words,   ///< Adds one to all fields of a word at once, so that carries cross fields.
  plus_one_in_fields,  ///< Adds one to each field, wrapping around within it.
};

/// What a format allows its scales to be.
enum class ScaleRule : u8 { finite, positive, power_of_two };

/// A stored tensor, seen as `matrices` grids of `rows` by `columns`. A vector is one row.
struct Parameter {
  Role role;
  const StoredTensor* tensor;
  u64 matrices = 1;  ///< If 1, all matrices of codes share the grid.
  u64 rows = 1;
  u64 columns = tensor->elements();
  DType dtype = tensor->dtype;  ///< How to read it; many files label such bytes U8.
  Layout layout = Layout::rows;
  Transform transform = Transform::none;
  Coding coding{};  ///< Of the packed layouts.
  u64 block = 0;
  float constant = 0;
};

/// The codes are `matrices` matrices of `rows` by `columns`, in stored orientation.
struct Recipe {
  std::string format;  ///< For people, such as "fp8 e4m3, per row". Empty if stored dense.
  size_t family = 0;   ///< If it is quantized: the position of its format in the table of families.

  /// Every stored tensor that the weight consumes, descriptors too. The codes come first.
  std::vector<const StoredTensor*> parts;

  Coding coding;
  u64 matrices = 1;
  u64 rows = 0;
  u64 columns = 0;
  u64 pitch = 0;         ///< Bytes from one stored row, or row of words, to the next.
  u64 matrix_pitch = 0;  ///< Bytes from one matrix to the next.
  u32 word_bytes = 4;    ///< For `Packing::down_columns`; other sizes are regrouped when read.
  bool transposed = false;

  u64 block_rows = whole_axis;
  u64 block_columns = whole_axis;
  u64 row_phase = 0;  ///< How many rows of the first block come before the matrix.
  float factor = 1;   ///< Multiplies every value, after the grids.
  ScaleRule scale_rule = ScaleRule::finite;
  std::vector<Parameter> parameters;

  const StoredTensor& codes() const { return *parts.front(); }
  bool quantized() const { return !format.empty(); }

  /// The size in units, which are elements, or bytes for the dense types narrower than a byte.
  u64 units() const { return matrices * rows * columns; }

  /// Null if there is no such parameter.
  const Parameter* find(Role role) const;
  bool has(Role role) const { return find(role) != nullptr; }
  bool has_zero_points() const { return has(Role::zero_point) || has(Role::group_widths); }

  bool has_column_factors() const {
    return factor != 1 || has(Role::column_factor) || has(Role::matrix_factor);
  }

  /// Adds a grid with a cell for each of the blocks that are set, and returns it for amending.
  Parameter& add_grid(Role role, const StoredTensor& tensor);
  Parameter& add_vector(Role role, const StoredTensor& tensor);
};

/// The recipe of a tensor that needs no parameters: one long row.
Recipe plain_recipe(const StoredTensor& tensor);

/// Cuts a recipe that is one long row into `rows` by `columns`, for transposing. Others are kept.
void reshape(Recipe& recipe, u64 rows, u64 columns);

/// Calls `visit(name, value)` for everything that decides a recipe's values. A value is a `u64` or
/// a `const StoredTensor&`.
void for_each_field(const Recipe& recipe, const auto& visit) {
  const auto number = [&](const char* name, auto value) { visit(name, static_cast<u64>(value)); };
  const auto coding = [&](const Coding& value) {
    number("element", value.element);
    number("packing", value.packing);
    number("bits", value.bits);
    number("offset", value.offset);
    number("block_type", value.block_type);
    number("block_values", value.block_values);
  };
  visit("codes", recipe.codes());
  coding(recipe.coding);
  number("matrices", recipe.matrices);
  number("rows", recipe.rows);
  number("columns", recipe.columns);
  number("pitch", recipe.pitch);
  number("matrix_pitch", recipe.matrix_pitch);
  number("word_bytes", recipe.word_bytes);
  number("transposed", recipe.transposed);
  number("block_rows", recipe.block_rows);
  number("block_columns", recipe.block_columns);
  number("row_phase", recipe.row_phase);
  number("factor", std::bit_cast<u32>(recipe.factor));
  for (const Parameter& parameter : recipe.parameters) {
    visit("parameter", *parameter.tensor);
    number("role", parameter.role);
    number("matrices", parameter.matrices);
    number("rows", parameter.rows);
    number("columns", parameter.columns);
    number("dtype", parameter.dtype);
    number("layout", parameter.layout);
    number("transform", parameter.transform);
    coding(parameter.coding);
    number("block", parameter.block);
    number("constant", std::bit_cast<u32>(parameter.constant));
  }
}

/// Prints every field of a recipe, for a bug report.
std::string recipe_text(const Recipe& recipe);

}  // namespace unquant
