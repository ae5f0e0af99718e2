#include "tensor/byte_ranges.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace unquant {
namespace {

/// Regions of a row start on a multiple of this where they can, which suits every kernel.
constexpr u64 column_step = 256;

}  // namespace

Region first_region(const Recipe& recipe, u64 begin, u64 end, u64 limit) {
  const u64 width = dense_row_length(recipe);
  const u64 height = recipe.transposed ? recipe.columns : recipe.rows;
  const u64 wanted = std::min(end - begin, limit);
  Rect rect{begin / width % height, begin % width, 1, 0};
  if (rect.column != 0 || wanted < width) {
    const u64 rest = std::min(width - rect.column, end - begin);
    rect.columns = limit >= rest         ? rest
                   : limit > column_step ? round_down(limit, column_step)
                                         : limit;
  } else {
    const u64 rest = std::min(height - rect.row, (end - begin) / width);
    const u64 rows = limit / width;
    rect.rows = rows >= rest                             ? rest
                : recipe.transposed && rows > strip_rows ? round_down(rows, strip_rows)
                                                         : rows;
    rect.columns = width;
  }
  return {begin / width / height, recipe.transposed ? rect.transposed() : rect};
}

bool has_scattered_rows(const Recipe& recipe) {
  return recipe.transposed ||
         std::ranges::count(recipe.parameters, Layout::columns, &Parameter::layout) > 0;
}

u64 footprint(const Recipe& recipe, const Rect& rect, Codes codes) {
  const bool word_rows = recipe.coding.packing == Packing::down_columns;
  const bool mapped_columns = recipe.has(Role::column_groups);
  const u64 columns = std::min(rect.columns + packing_period(recipe.coding) - 1, recipe.columns);
  const u64 rows = recipe.has(Role::row_order) ? recipe.rows : rect.rows;
  u64 bytes = word_rows ? (ceil_div(rows * recipe.coding.bits, 32) + 1) * 4 * columns
                        : rows * packed_bytes(recipe.coding, columns);
  if (recipe.word_bytes != 4) bytes *= 2;
  if (codes == Codes::in_place) bytes = 0;
  if (const Parameter* scales = recipe.find(Role::scale)) {
    const u64 grid_rows = word_rows ? scales->rows : (rows - 1) / recipe.block_rows + 1;
    const u64 grid_columns =
        mapped_columns ? scales->columns : (columns - 1) / recipe.block_columns + 1;
    // Each cell takes an F32 for each grid, plus two bytes for one grid's stored form.
    const u64 per_cell =
        4 + (recipe.has_zero_points() ? 4 : 0) + (recipe.has(Role::bias) ? 4 : 0) + 2;
    // Groups that are mapped may lie anywhere, but a part of a row seldom touches them all.
    bytes += std::min(grid_rows, rows) * std::min(grid_columns, columns) * per_cell;
  }
  // Each table entry is held three times: as a 64-bit integer, checked, and in the kernels' form.
  constexpr u64 per_table_entry = 32;
  if (word_rows || recipe.has(Role::row_divisor)) bytes += rows * per_table_entry;
  if (mapped_columns || recipe.has_column_factors()) bytes += columns * per_table_entry;
  return bytes;
}

Region fitting_region(const Recipe& recipe, u64 begin, u64 end, u64 budget, Codes codes) {
  const auto fits = [&](u64 limit) {
    return footprint(recipe, first_region(recipe, begin, end, limit).rect, codes) <= budget;
  };
  // A permuted row needs all its tables however little of it is wanted.
  u64 low =
      std::min(end - begin, recipe.has(Role::row_order) ? dense_row_length(recipe) : column_step);
  u64 high = end - begin;
  if (fits(high)) low = high;
  while (low + 1 < high) {
    const u64 middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return first_region(recipe, begin, end, low);
}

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

ByteRange tensor_bytes(const StoredTensor& tensor, Interval bytes) {
  return window_of(tensor, 0, 1, tensor.bytes, {0, 1}, bytes);
}

ByteRange plain_bytes(const StoredTensor& tensor, Interval units) {
  const u64 width = dtype_width(tensor.dtype);
  return tensor_bytes(tensor, {units.begin * width, units.end * width});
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

Window RangeReader::find(const ByteRange& range) const {
  return batch_ ? batch_->find(range.tensor->file, range.stripes) : Window{};
}

void RangeReader::copy(const ByteRange& range, u8* out) const {
  const Window window = find(range);
  if (!window.data) return range.tensor->file->read(range.stripes, out);
  const u64 length = range.stripes.length;
  for (u64 i = 0; i < range.stripes.count; ++i)
    std::memcpy(out + i * length, window.data + i * window.pitch, length);
}

std::span<const u8> RangeReader::read(const ByteRange& range) {
  const u64 size = range.stripes.bytes();
  const Window window = find(range);
  if (window.data && (range.stripes.count == 1 || window.pitch == range.stripes.length))
    return {window.data, size};
  copy(range, scratch_.reserve(size));
  return {scratch_.data(), size};
}

}  // namespace unquant
