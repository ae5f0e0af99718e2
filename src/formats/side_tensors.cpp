#include "formats/side_tensors.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "decode/cpu/cpu_decoder.h"
#include "decode/floats.h"

namespace unquant {
namespace {

void widen(DType dtype, const u8* bytes, std::span<float> out) {
  if (dtype == DType::F8_E8M0) {
    std::transform(bytes, bytes + out.size(), out.begin(),
                   [](u8 code) { return e8m0_value(code); });
  } else if (is_integer(dtype)) {
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = static_cast<float>(integer_at(dtype, bytes, i));
  } else {
    cast_floats(dtype, bytes, out.size(), DType::F32, out.data());
  }
}

GridTensor flat(const StoredTensor& tensor) { return {&tensor, 1, tensor.elements()}; }

}  // namespace

bool is_scale_type(DType dtype) {
  return is_dense_float(dtype) || dtype == DType::F8_E8M0 || dtype == DType::U8;
}

std::vector<u8> GridTensor::read_bytes(u64 matrix, const Rect& window) const {
  const u64 width = dtype_width(dtype);
  const u64 first = (matrix * rows + window.row) * columns + window.column;
  if (window.size() == 0) return {};
  if ((first + (window.rows - 1) * columns + window.columns) * width > tensor->bytes) {
    throw std::logic_error("a read past the end of " + tensor->name);
  }
  std::vector<u8> bytes(window.size() * width);
  tensor->file->read(
      {tensor->offset + first * width, window.columns * width, columns * width, window.rows},
      bytes.data());
  return bytes;
}

void GridTensor::read(u64 matrix, const Rect& window, std::span<float> out) const {
  widen(dtype, read_bytes(matrix, window).data(), out);
}

void GridTensor::read_tiled_scales(const Grids& grids) const {
  constexpr u64 tile_cells = 512;
  const Rect& cells = grids.cells;
  const u64 top = cells.row / 128;
  const u64 left = cells.column / 4;
  const u64 down = ceil_div(cells.row + cells.rows, 128) - top;
  const u64 across = ceil_div(cells.column + cells.columns, 4) - left;
  const GridTensor tiles{tensor, ceil_div(rows, 128), ceil_div(columns, 4) * tile_cells, dtype};
  const auto stored =
      tiles.read_bytes(grids.matrix, {top, left * tile_cells, down, across * tile_cells});

  std::vector<u8> plain;
  plain.reserve(cells.size());
  for (u64 r = cells.row; r < cells.row + cells.rows; ++r) {
    const u8* row =
        stored.data() + (r / 128 - top) * across * tile_cells + r % 32 * 16 + r % 128 / 32 * 4;
    for (u64 c = cells.column; c < cells.column + cells.columns; ++c) {
      plain.push_back(row[(c / 4 - left) * tile_cells + c % 4]);
    }
  }
  widen(dtype, plain.data(), grids.scales);
}

GridTensor scale_grid(const StoredTensor& tensor, u64 rows, u64 columns) {
  return {&tensor, rows, columns, tensor.dtype == DType::U8 ? DType::F8_E8M0 : tensor.dtype};
}

Shape tiled_shape(u64 rows, u64 columns) { return {round_up(rows, 128), round_up(columns, 4)}; }

void read_floats(const StoredTensor& tensor, u64 first, std::span<float> out) {
  flat(tensor).read(0, {0, first, 1, out.size()}, out);
}

float read_float(const StoredTensor& tensor, u64 index) {
  float value = 0;
  read_floats(tensor, index, {&value, 1});
  return value;
}

std::vector<i64> read_integers(const StoredTensor& tensor, u64 first, u64 count) {
  const std::vector<u8> bytes = flat(tensor).read_bytes(0, {0, first, 1, count});
  std::vector<i64> values(count);
  for (u64 i = 0; i < count; ++i) values[i] = integer_at(tensor.dtype, bytes.data(), i);
  return values;
}

void read_groups(const StoredTensor& table, u64 groups, u64 first, std::span<u32> out) {
  const std::vector<i64> values = read_integers(table, first, out.size());
  for (size_t i = 0; i < out.size(); ++i) {
    if (values[i] < 0 || static_cast<u64>(values[i]) >= groups) {
      fail(Code::bad_group_table, table.location(),
           "{} puts input {} in group {}, but there are only {}; the file is damaged",
           quote(table.name), first + i, values[i], count_of(groups, "group"));
    }
    out[i] = static_cast<u32>(values[i]);
  }
}

Json read_json(const StoredTensor& tensor) {
  if (tensor.bytes > MiB) {
    fail(Code::bad_layout, tensor.location(), "{} is too large for a description",
         quote(tensor.name));
  }
  std::string text = tensor.file->read_text(tensor.offset, tensor.bytes);
  text.erase(text.find_last_not_of('\0') + 1);
  try {
    return Json::parse(std::move(text), tensor.file->path());
  } catch (const Error& error) {
    fail(Code::bad_layout, tensor.location(), "{} should describe its weight, but holds {}",
         quote(tensor.name), error.what());
  }
}

bool all_pieces(const StoredTensor& tensor, const std::function<bool(std::span<const u8>)>& test) {
  // Multiples of 24 bytes hold whole elements of any type, and whole runs of 3-bit fields.
  constexpr u64 first_size = u64{24} * 32;
  constexpr u64 later_size = 24 * (16 * KiB);
  std::vector<u8> piece;
  for (u64 done = 0; done < tensor.bytes; done += piece.size()) {
    piece.resize(std::min(done == 0 ? first_size : later_size, tensor.bytes - done));
    tensor.file->read(tensor.offset + done, piece);
    if (!test(piece)) return false;
  }
  return true;
}

bool all_zero(DType dtype, std::span<const u8> bytes) {
  // In a word of floats, every sign bit is left out.
  const u64 bits = dtype_bits(dtype);
  u64 mask = UINT64_MAX;
  for (u64 sign = bits - 1; is_dense_float(dtype) && sign < 64; sign += bits)
    mask ^= u64{1} << sign;

  const size_t whole = round_down(bytes.size(), 8);
  for (size_t i = 0; i < whole; i += 8) {
    if (load_unaligned<u64>(&bytes[i]) & mask) return false;
  }
  u64 rest = 0;
  if (whole < bytes.size()) std::memcpy(&rest, &bytes[whole], bytes.size() - whole);
  return (rest & mask) == 0;
}

bool all_zero(const StoredTensor& tensor) {
  return all_pieces(tensor,
                    [&](std::span<const u8> piece) { return all_zero(tensor.dtype, piece); });
}

void read_packed_rows(const StoredTensor& tensor, const Coding& coding, const Rect& window,
                      std::span<float> out, const std::function<void(std::span<u8>)>& adjust) {
  constexpr u64 period = 64;  // Fields that fill whole words of any size.
  const u64 row_bytes = tensor.shape.back() * dtype_width(tensor.dtype);
  const u64 origin = round_down(window.column, period);
  const u64 begin = packed_bytes(coding, origin);
  const u64 end =
      std::min(packed_bytes(coding, round_up(window.column + window.columns, period)), row_bytes);

  const GridTensor rows{&tensor, tensor.shape.front(), row_bytes, DType::U8};
  std::vector<u8> bytes = rows.read_bytes(0, {window.row, begin, window.rows, end - begin});
  if (adjust) adjust(bytes);
  bytes.resize(bytes.size() + code_padding);
  decode_on_cpu({.coding = coding, .codes = bytes.data(), .pitch = end - begin},
                {0, window.column - origin, window.rows, window.columns}, {DType::F32}, out.data());
}

}  // namespace unquant
