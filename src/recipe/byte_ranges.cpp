#include "recipe/byte_ranges.h"

#include <algorithm>
#include <stdexcept>

namespace unquant {
namespace {

Interval blocks_of(u64 first, u64 count, u64 block) {
  return {first / block, (first + count - 1) / block + 1};
}

/// A window of a tensor that is a stack of matrices with `height` rows of `pitch` bytes.
ByteRange window_of(const StoredTensor& tensor, u64 matrix, u64 height, u64 pitch, Interval rows,
                    Interval bytes) {
  return {&tensor,
          {tensor.offset + (matrix * height + rows.begin) * pitch + bytes.begin, bytes.size(),
           pitch, rows.size()}};
}

/// The cells of `parameter` that `rect` needs, given that its grids need `cells`.
Rect window_for(const Recipe& recipe, const Parameter& parameter, const Rect& rect,
                const Rect& cells) {
  switch (parameter.role) {
    case Role::scale: return stored_scale_cells(recipe, cells);
    case Role::first_scale_row: return {parameter.rows - 1, cells.column, 1, cells.columns};
    case Role::zero_point:
    case Role::bias: return cells;
    case Role::group_step: return {0, cells.row, 1, cells.rows};
    case Role::row_groups:
    case Role::row_divisor: return {0, rect.row, 1, rect.rows};
    case Role::column_groups:
    case Role::column_factor: return {0, rect.column, 1, rect.columns};
    default: return {0, 0, parameter.rows, parameter.columns};
  }
}

bool lies_inside(const ByteRange& range) {
  const auto& [offset, length, stride, count] = range.stripes;
  const u64 end = offset - range.tensor->offset + (count - 1) * stride + length;
  return count == 0 || (length <= stride && end <= range.tensor->bytes);
}

}  // namespace

Rect aligned_to_packing(const Recipe& recipe, Rect rect) {
  const u64 period = packing_period(recipe.coding);
  const u64 end = std::min(round_up(rect.column + rect.columns, period), recipe.columns);
  rect.column = round_down(rect.column, period);
  rect.columns = end - rect.column;
  return rect;
}

Interval code_rows_of(const Recipe& recipe, const Rect& rect) {
  if (recipe.has(Role::row_order)) return {0, recipe.codes().shape[0]};
  if (recipe.coding.packing != Packing::down_columns) return {rect.row, rect.row + rect.rows};
  const u64 bits = recipe.coding.bits;
  return {rect.row * bits / 32, ceil_div((rect.row + rect.rows) * bits, 32)};
}

Rect cells_of(const Recipe& recipe, const Rect& rect) {
  const Parameter* scales = recipe.find(Role::scale);
  if (!scales) return {};
  Interval rows = blocks_of(rect.row + recipe.row_phase, rect.rows, recipe.block_rows);
  Interval columns = blocks_of(rect.column, rect.columns, recipe.block_columns);
  if (recipe.has(Role::row_groups) || recipe.has(Role::group_widths)) rows = {0, scales->rows};
  if (recipe.has(Role::column_groups)) columns = {0, scales->columns};
  return {rows.begin, columns.begin, rows.size(), columns.size()};
}

Rect stored_scale_cells(const Recipe& recipe, Rect cells) {
  if (recipe.row_phase > 0) --(cells.row > 0 ? cells.row : cells.rows);
  return cells;
}

ByteRange code_bytes(const Recipe& recipe, u64 matrix, Interval rows, const Rect& rect) {
  const StoredTensor& codes = recipe.codes();
  u64 begin = packed_bytes(recipe.coding, rect.column);
  u64 length = packed_bytes(recipe.coding, rect.columns);
  if (const u64 word = recipe.word_bytes; word != 4) {
    rows = {4 * rows.begin / word, std::min(ceil_div(4 * rows.end, word), codes.shape[0])};
    begin = rect.column * word;
    length = rect.columns * word;
  }
  begin += matrix * recipe.matrix_pitch;
  return window_of(codes, 0, 0, recipe.pitch, rows, {begin, begin + length});
}

ByteRange plain_bytes(const StoredTensor& tensor, Interval units) {
  const u64 width = dtype_width(tensor.dtype);
  return window_of(tensor, 0, 1, tensor.bytes, {0, 1}, {units.begin * width, units.end * width});
}

u64 field_position(const Coding& coding, u64 row) {
  if (coding.packing != Packing::whole_words) return row * coding.bits;
  const u64 per_word = 32 / coding.bits;
  return row / per_word * 32 + row % per_word * coding.bits;
}

u64 flat_index(const Recipe& recipe, const Parameter& grid, u64 row, u64 column) {
  return (row * recipe.columns + column * recipe.block_columns) / grid.block;
}

ByteRange cell_bytes(const Recipe& recipe, const Parameter& parameter, u64 matrix,
                     const Rect& cells) {
  const StoredTensor& tensor = *parameter.tensor;
  const Coding& coding = parameter.coding;
  const u64 width = dtype_width(parameter.dtype);
  const u64 bottom = cells.row + cells.rows;
  const u64 right = cells.column + cells.columns;
  if (parameter.matrices == 1) matrix = 0;
  switch (parameter.layout) {
    case Layout::swizzled: {
      const u64 tile = swizzle_rows * swizzle_columns * width;
      return window_of(
          tensor, matrix, ceil_div(parameter.rows, swizzle_rows),
          ceil_div(parameter.columns, swizzle_columns) * tile,
          blocks_of(cells.row, cells.rows, swizzle_rows),
          {cells.column / swizzle_columns * tile, ceil_div(right, swizzle_columns) * tile});
    }
    case Layout::packed_rows: {
      const u64 pitch = tensor.shape.back() * width;
      return window_of(tensor, matrix, parameter.rows, pitch, {cells.row, bottom},
                       {packed_bytes(coding, round_down(cells.column, field_period)),
                        std::min(packed_bytes(coding, round_up(right, field_period)), pitch)});
    }
    case Layout::packed_columns:
      return window_of(tensor, matrix, ceil_div(packed_bytes(coding, parameter.rows), 4),
                       4 * parameter.columns,
                       {field_position(coding, cells.row) / 32,
                        ceil_div(field_position(coding, bottom - 1) + coding.bits, 32)},
                       {4 * cells.column, 4 * right});
    case Layout::flat_blocks:
      return window_of(tensor, 0, 1, tensor.bytes, {0, 1},
                       {flat_index(recipe, parameter, cells.row, cells.column) * width,
                        (flat_index(recipe, parameter, bottom - 1, right - 1) + 1) * width});
    case Layout::columns:
      return window_of(tensor, matrix, parameter.columns, parameter.rows * width,
                       {cells.column, right}, {cells.row * width, bottom * width});
    case Layout::rows: break;
  }
  return window_of(tensor, matrix, parameter.rows, parameter.columns * width, {cells.row, bottom},
                   {cells.column * width, right * width});
}

void list_byte_ranges(const Recipe& recipe, const Region& region, std::vector<ByteRange>& ranges) {
  const Rect rect = aligned_to_packing(recipe, region.rect);
  const Rect cells = cells_of(recipe, rect);
  ranges.assign(1, code_bytes(recipe, region.matrix, code_rows_of(recipe, rect), rect));
  for (const Parameter& parameter : recipe.parameters)
    ranges.push_back(
        cell_bytes(recipe, parameter, region.matrix, window_for(recipe, parameter, rect, cells)));
}

void check_recipe(const Recipe& recipe) {
  if (recipe.units() == 0) return;
  thread_local std::vector<ByteRange> ranges;
  list_byte_ranges(recipe, {recipe.matrices - 1, {0, 0, recipe.rows, recipe.columns}}, ranges);
  if (!std::ranges::all_of(ranges, lies_inside))
    throw std::logic_error("a recipe reads outside its tensors: " + recipe_text(recipe));
}

}  // namespace unquant
