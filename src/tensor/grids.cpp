#include "tensor/grids.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/text.h"
#include "kernels/cpu/cpu_decoder.h"
#include "kernels/element.h"

namespace unquant {
namespace {

/// Where a row's cells begin in a swizzled tile. A tile has 32 lines of 16 bytes, and line r holds
/// four cells of the rows r, r + 32 and so on.
constexpr u64 row_in_tile(u64 row) { return row % 32 * 16 + row % swizzle_rows / 32 * 4; }

template <class Word>
void add_to_words(std::span<u8> bytes, u64 addend) {
  for (size_t i = 0; i < bytes.size(); i += sizeof(Word)) {
    const auto word = static_cast<Word>(load_unaligned<Word>(&bytes[i]) + addend);
    std::memcpy(&bytes[i], &word, sizeof word);
  }
}

void add_one_in_words(std::span<u8> bytes, u32 bits, u64 word_bytes) {
  const u64 ones = UINT64_MAX / ((1U << bits) - 1);
  if (word_bytes == 1) add_to_words<u8>(bytes, ones);
  if (word_bytes == 2) add_to_words<u16>(bytes, ones);
  if (word_bytes == 4) add_to_words<u32>(bytes, ones);
  if (word_bytes == 8) add_to_words<u64>(bytes, ones);
}

float unsigned_e5m3_value(u8 code) {
  return code == 255 ? float_of(quiet_nan_bits) : minifloat_value<5, 3, 15>(code);
}

}  // namespace

void widen(DType dtype, const u8* bytes, std::span<float> values) {
  if (dtype == DType::F8_E8M0) {
    std::transform(bytes, bytes + values.size(), values.begin(),
                   [](u8 code) { return e8m0_value(code); });
  } else if (is_integer(dtype)) {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(integer_at(dtype, bytes, i));
  } else {
    cast_floats(dtype, bytes, values.size(), DType::F32, values.data());
  }
}

void GridReader::read(const Parameter& grid, const Rect& cells, std::span<float> out) {
  switch (grid.layout) {
    case Layout::rows: return read_run(grid, cells, cells.column, out);
    case Layout::columns: return read_columns(grid, cells, out);
    case Layout::swizzled: return read_swizzled(grid, cells, out);
    case Layout::packed_rows: return read_packed_rows(grid, cells, out);
    case Layout::packed_columns: return read_packed_columns(grid, cells, out);
    case Layout::flat_blocks: return read_flat_blocks(grid, cells, out);
  }
}

void GridReader::read_scales(const Rect& cells, std::span<float> out) {
  const Parameter& scales = *recipe_.find(Role::scale);
  const Rect stored = stored_scale_cells(recipe_, cells);
  if (stored.rows > 0) read(scales, stored, out.last(stored.size()));
  if (stored.rows < cells.rows) {
    const Parameter& other = *recipe_.find(Role::first_scale_row);
    read(other, {other.rows - 1, cells.column, 1, cells.columns}, out.first(cells.columns));
  }
  if (scales.transform == Transform::reciprocal) {
    // An infinite scale must not become zero, or `check_scales` would not refuse it.
    for (float& scale : out) scale = is_finite(scale) ? 1 / scale : scale;
  }
  if (const Parameter* multiplier = recipe_.find(Role::scale_multiplier)) {
    const float value = read_matrix_value(*multiplier);
    for (float& scale : out) scale *= value;
  }
  if (const Parameter* divisor = recipe_.find(Role::scale_divisor)) {
    const float value = read_matrix_value(*divisor);
    for (float& scale : out) scale /= value;
  }
  if (recipe_.coding.packing == Packing::rotated) {
    // Kernels multiply by a matrix of ones and minus ones, and this makes it a rotation.
    const float norm = std::sqrt(static_cast<float>(recipe_.coding.block_values));
    for (float& scale : out) scale /= norm;
  }
  if (const Parameter* steps = recipe_.find(Role::group_step))
    apply_group_steps(*steps, cells, out);
}

void GridReader::read_vector(const Parameter& vector, u64 first, std::span<float> out) {
  widen(vector.dtype, bytes_of(vector, {0, first, 1, out.size()}).data(), out);
}

std::vector<i64> GridReader::read_integers(const Parameter& vector, u64 first, u64 count) {
  const u8* bytes = bytes_of(vector, {0, first, 1, count}).data();
  std::vector<i64> values(count);
  for (u64 i = 0; i < count; ++i) values[i] = integer_at(vector.dtype, bytes, i);
  return values;
}

std::span<const u8> GridReader::bytes_of(const Parameter& parameter, const Rect& cells) {
  return reader_.read(cell_bytes(recipe_, parameter, matrix_, cells));
}

float GridReader::read_matrix_value(const Parameter& parameter) {
  float value = 0;
  read_vector(parameter, 0, {&value, 1});
  if (!is_finite(value)) {
    fail(Code::bad_scale, parameter.tensor->location(), "the global scale {} is {}",
         quote(parameter.tensor->name), value);
  }
  return value;
}

void GridReader::read_run(const Parameter& grid, const Rect& cells, u64 first,
                          std::span<float> out) {
  const Parameter* outer = grid.role == Role::scale ? recipe_.find(Role::outer_scale) : nullptr;
  if (grid.transform == Transform::unsigned_e5m3) {
    std::ranges::transform(bytes_of(grid, cells), out.begin(), unsigned_e5m3_value);
    return;
  }
  if (grid.transform == Transform::logarithm_of_negated) {
    widen(grid.dtype, bytes_of(grid, cells).data(), out);
    for (float& value : out) value = static_cast<float>(std::log(-double{value}));
    return;
  }
  if (!outer) return widen(grid.dtype, bytes_of(grid, cells).data(), out);

  std::array<float, 256> codebook{};
  read_vector(*recipe_.find(Role::scale_codebook), 0, codebook);
  const u64 first_block = first / outer->block;
  std::vector<float> factors(ceil_div(first + out.size(), outer->block) - first_block);
  read_vector(*outer, first_block, factors);
  const u8* codes = bytes_of(grid, cells).data();
  const float offset = outer->constant;
  for (u64 i = 0, block = 0; i < out.size(); ++block) {
    const u64 stop = std::min<u64>((first_block + block + 1) * outer->block - first, out.size());
    for (const float factor = factors[block]; i < stop; ++i)
      out[i] = codebook[codes[i]] * factor + offset;
  }
}

void GridReader::read_columns(const Parameter& grid, const Rect& cells, std::span<float> out) {
  const u64 column_bytes = cells.rows * dtype_width(grid.dtype);
  const u8* stored = bytes_of(grid, cells).data();
  std::vector<float> column(cells.rows);
  for (u64 c = 0; c < cells.columns; ++c) {
    widen(grid.dtype, stored + c * column_bytes, column);
    for (u64 r = 0; r < cells.rows; ++r) out[r * cells.columns + c] = column[r];
  }
}

/// A tile is 512 bytes: 32 lines of 16, in which line r holds four cells from each of the rows r,
/// r + 32, r + 64 and r + 96.
void GridReader::read_swizzled(const Parameter& grid, const Rect& cells, std::span<float> out) {
  constexpr u64 tile = swizzle_rows * swizzle_columns;
  const u64 top = cells.row / swizzle_rows;
  const u64 left = cells.column / swizzle_columns;
  const u64 across = ceil_div(cells.column + cells.columns, swizzle_columns) - left;
  const u8* stored = bytes_of(grid, cells).data();

  std::vector<u8> plain(cells.size());
  u8* to = plain.data();
  for (u64 r = cells.row; r < cells.row + cells.rows; ++r) {
    const u8* row = stored + (r / swizzle_rows - top) * across * tile + row_in_tile(r);
    for (u64 c = cells.column; c < cells.column + cells.columns; ++c)
      *to++ = row[(c / swizzle_columns - left) * tile + c % swizzle_columns];
  }
  widen(grid.dtype, plain.data(), out);
}

void GridReader::read_packed_rows(const Parameter& grid, const Rect& cells, std::span<float> out) {
  const std::span<const u8> stored = bytes_of(grid, cells);
  std::vector<u8> bytes(stored.size() + code_padding);
  std::ranges::copy(stored, bytes.begin());
  if (grid.transform == Transform::plus_one_in_words)
    add_one_in_words({bytes.data(), stored.size()}, grid.coding.bits, dtype_width(grid.dtype));
  decode_on_cpu({.coding = grid.coding, .codes = bytes.data(), .pitch = stored.size() / cells.rows},
                {0, cells.column % field_period, cells.rows, cells.columns}, {DType::F32},
                out.data());
  if (grid.transform == Transform::plus_one_in_fields) {
    const auto largest = static_cast<float>((1U << grid.coding.bits) - 1);
    for (float& value : out) value = value == largest ? 0 : value + 1;
  }
}

void GridReader::read_packed_columns(const Parameter& grid, const Rect& cells,
                                     std::span<float> out) {
  const Coding& coding = grid.coding;
  const u8* words = bytes_of(grid, cells).data();
  const u64 top = field_position(coding, cells.row) / 32;
  for (u64 r = 0; r < cells.rows; ++r) {
    const u64 bit = field_position(coding, cells.row + r);
    const RowAddress address{static_cast<u32>(bit / 32 - top), 0, static_cast<u16>(bit % 32),
                             static_cast<u16>(coding.bits)};
    const Slice slice{
        .coding = {Element::integer, Packing::down_columns, coding.bits, coding.offset},
        .codes = words,
        .pitch = 4 * cells.columns,
        .row_addresses = &address};
    for (u64 c = 0; c < cells.columns; ++c) out[r * cells.columns + c] = code_value(slice, 0, c);
  }
}

void GridReader::read_flat_blocks(const Parameter& grid, const Rect& cells, std::span<float> out) {
  const auto index = [&](u64 r, u64 c) {
    return flat_index(recipe_, grid, cells.row + r, cells.column + c);
  };
  const u64 first = index(0, 0);
  std::vector<float> values(index(cells.rows - 1, cells.columns - 1) - first + 1);
  read_run(grid, cells, first, values);
  for (u64 r = 0; r < cells.rows; ++r) {
    for (u64 c = 0; c < cells.columns; ++c)
      out[r * cells.columns + c] = values[index(r, c) - first];
  }
}

/// The two roundings to F16 are part of the format: the quantizer chose its codes against them.
void GridReader::apply_group_steps(const Parameter& steps, const Rect& cells,
                                   std::span<float> scales) {
  std::vector<float> values(cells.rows);
  read_vector(steps, cells.row, values);
  std::vector<u16> halves(cells.columns);
  for (u64 r = 0; r < cells.rows; ++r) {
    const auto row = scales.subspan(r * cells.columns, cells.columns);
    const float step = f16_value(F16::round(values[r] / 256));
    for (float& scale : row) scale = scale * scale * step;
    cast_floats(DType::F32, row.data(), row.size(), DType::F16, halves.data());
    cast_floats(DType::F16, halves.data(), halves.size(), DType::F32, row.data());
  }
}

u64 cell_offset(const Parameter& grid, u64 matrix, u64 row, u64 column) {
  if (grid.matrices == 1) matrix = 0;
  if (grid.layout == Layout::rows)
    return ((matrix * grid.rows + row) * grid.columns + column) * dtype_width(grid.dtype);

  const u64 band = matrix * ceil_div(grid.rows, swizzle_rows) + row / swizzle_rows;
  const u64 tile = band * ceil_div(grid.columns, swizzle_columns) + column / swizzle_columns;
  return tile * swizzle_rows * swizzle_columns + row_in_tile(row) + column % swizzle_columns;
}

namespace {

RowAddress address_of(u64 first_word_row, u64 index, u32 bits, u64 group) {
  const u64 bit = index * bits;
  return {static_cast<u32>(first_word_row + bit / 32), static_cast<u32>(group),
          static_cast<u16>(bit % 32), static_cast<u16>(bits)};
}

std::vector<RowAddress> permuted_addresses(GridReader& reader, const Parameter& order,
                                           std::span<const PackedGroup> groups, Interval rows) {
  std::vector<RowAddress> packed;
  packed.reserve(order.columns);
  for (size_t g = 0; g < groups.size(); ++g) {
    for (u64 i = 0; i < groups[g].rows; ++i)
      packed.push_back(address_of(groups[g].first_word_row, i, groups[g].bits, g));
  }

  const std::vector<i64> positions = reader.read_integers(order, 0, order.columns);
  std::vector<bool> seen(positions.size());
  std::vector<RowAddress> addresses(rows.size());
  for (size_t k = 0; k < positions.size(); ++k) {
    const auto position = static_cast<u64>(positions[k]);
    if (position >= seen.size() || seen[position]) {
      fail(Code::bad_group_table, order.tensor->location(),
           "{} is no permutation: entry {} is {}, which is {}", quote(order.tensor->name), k,
           positions[k], position >= seen.size() ? "out of range" : "taken");
    }
    seen[position] = true;
    if (k >= rows.begin && k < rows.end) addresses[k - rows.begin] = packed[position];
  }
  return addresses;
}

std::vector<PackedGroup> read_packed_groups(GridReader& reader, const Recipe& recipe) {
  const Parameter* widths = recipe.find(Role::group_widths);
  if (!widths) return {};
  const auto damaged = [&](std::string_view why) {
    fail(Code::bad_group_table, widths->tensor->location(), "{} is damaged: {}",
         quote(widths->tensor->name), why);
  };
  const std::vector<i64> pairs = reader.read_integers(*widths, 0, widths->columns);
  const u64 word_rows = recipe.codes().shape[0];

  std::vector<PackedGroup> groups;
  u64 total = 0;
  for (size_t i = 0; i < pairs.size(); i += 2) {
    const auto bits = static_cast<u32>(pairs[i]);
    const auto start = static_cast<u64>(pairs[i + 1]);
    const u64 end = i + 2 < pairs.size() ? static_cast<u64>(pairs[i + 3]) : word_rows;
    if (bits < 2 || bits > 8 || bits == 7)
      damaged(fmt::format("group {} has {} bits", i / 2, bits));
    if ((i == 0 && start != 0) || start >= end || end > word_rows || (end - start) * 32 % bits != 0)
      damaged(fmt::format("group {} spans rows {} to {} of {}", i / 2, start, end, word_rows));
    groups.push_back({bits, start, (end - start) * 32 / bits});
    total += groups.back().rows;
  }
  if (total != recipe.rows)
    damaged(fmt::format("its groups hold {} inputs, not {}", total, recipe.rows));
  return groups;
}

std::vector<RowAddress> read_row_addresses(GridReader& reader, const Recipe& recipe,
                                           std::span<const PackedGroup> groups, Interval rows) {
  if (const Parameter* order = recipe.find(Role::row_order))
    return permuted_addresses(reader, *order, groups, rows);
  std::vector<u32> mapped;
  if (const Parameter* table = recipe.find(Role::row_groups))
    mapped = read_groups(reader, *table, recipe.find(Role::scale)->rows, rows);
  std::vector<RowAddress> addresses(rows.size());
  for (u64 row = rows.begin; row < rows.end; ++row) {
    const u64 group = mapped.empty() ? row / recipe.block_rows : mapped[row - rows.begin];
    addresses[row - rows.begin] = address_of(0, row, recipe.coding.bits, group);
  }
  return addresses;
}

}  // namespace

std::vector<u32> read_groups(GridReader& reader, const Parameter& table, u64 groups,
                             Interval range) {
  const std::vector<i64> values = reader.read_integers(table, range.begin, range.size());
  std::vector<u32> checked(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] < 0 || static_cast<u64>(values[i]) >= groups) {
      fail(Code::bad_group_table, table.tensor->location(),
           "{} puts input {} in group {}, but there are only {}; the file is damaged",
           quote(table.tensor->name), range.begin + i, values[i], count_of(groups, "group"));
    }
    checked[i] = static_cast<u32>(values[i]);
  }
  return checked;
}

void RowMap::update(GridReader& reader, const Recipe& recipe, Interval rows) {
  const std::tuple wanted{&recipe, reader.matrix(), rows.begin, rows.end};
  if (known_ == wanted) return;
  known_ = {};
  packed_groups = read_packed_groups(reader, recipe);
  addresses = read_row_addresses(reader, recipe, packed_groups, rows);
  word_rows = groups = {UINT64_MAX, 0};
  for (const RowAddress& address : addresses) {
    const u64 words = address.shift + address.bits > 32 ? 2 : 1;
    word_rows = {std::min<u64>(word_rows.begin, address.word_row),
                 std::max(word_rows.end, address.word_row + words)};
    groups = {std::min<u64>(groups.begin, address.group),
              std::max<u64>(groups.end, address.group + 1)};
  }
  for (RowAddress& address : addresses) {
    address.word_row -= static_cast<u32>(word_rows.begin);
    address.group -= static_cast<u32>(groups.begin);
  }
  known_ = wanted;
}

}  // namespace unquant
