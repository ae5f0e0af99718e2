// compressed-tensors integers: a bit stream along each row (`pack-quantized`), or plain I8.
#include <algorithm>
#include <bit>
#include <set>

#include "decode/element.h"
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

/// Up to 0.17 a word held only whole fields; from 0.18 the stream runs on.
bool packs_whole_words(const Module& module, u32 bits, u64 columns) {
  if (32 % bits == 0 || columns <= 32 / bits) return false;
  const u64 words = module.codes.shape.back();
  const bool old_fits = ceil_div(columns, 32 / bits) == words;
  if (!old_fits || ceil_div(columns * bits, 32) != words) return old_fits;
  const std::string version = module.description().word("version");
  const auto minor = parse_count(std::string_view(version).substr(
      std::min<size_t>(2, version.size()), version.find('.', 2) - 2));
  if (!minor) {
    module.refuse(Code::ambiguous_layout,
                  "both {}-bit packings fit its shape, and the config has no version", bits);
  }
  return version.starts_with("0.") && *minor < 18;
}

Coding packed_coding(const Module& module, u64 columns) {
  const u64 words = module.codes.shape.back();
  const auto fits = [&](u64 bits) {
    return bits >= 1 && bits <= 8 &&
           (ceil_div(columns * bits, 32) == words || ceil_div(columns, 32 / bits) == words);
  };
  std::set<u64> widths;
  for (const Json* scheme : module.description().schemes_for(false)) {
    const u64 bits = (*scheme)["num_bits"].count().value_or(8);
    if (fits(bits)) widths.insert(bits);
  }
  if (module.description().weight_schemes.empty()) {
    for (u64 bits = 1; bits <= 8; ++bits) {
      if (fits(bits)) widths.insert(bits);
    }
  }
  if (widths.empty()) {
    module.refuse(Code::bad_layout, "no width in the config packs {} columns into {} words",
                  columns, words);
  }
  if (widths.size() > 1) {
    module.refuse(Code::ambiguous_layout,
                  "{} and {} bits both fit its shape; pass a --config that has one",
                  *widths.begin(), *widths.rbegin());
  }
  const auto bits = static_cast<u32>(*widths.begin());
  return {Element::integer,
          packs_whole_words(module, bits, columns) ? Packing::whole_words : Packing::stream, bits,
          1 << (bits - 1)};
}

Shape stated_shape(const Module& module, const StoredTensor& stated) {
  const Shape& packed = module.codes.shape;
  if (packed.size() < 2)
    module.refuse(Code::bad_layout, "weight_packed is {}", module.codes.type_text());
  // For stacked experts it may describe one of them.
  const size_t rank = stated.elements() == 2 ? 2 : packed.size();
  module.expect(stated, is_integer, {rank});
  Shape shape = packed;
  std::ranges::copy(read_integers(stated, 0, rank), std::span(shape).last(rank).begin());
  if (!std::equal(shape.begin(), shape.end() - 1, packed.begin()) ||
      shape.back() / 32 > packed.back() || module.codes.bytes == 0) {
    module.refuse(Code::bad_layout, "weight_shape says {}, which does not fit codes of {}",
                  shape_text(shape), module.codes.type_text());
  }
  return shape;
}

BlockSize find_block(const Module& module, const StoredTensor& scales) {
  const Recipe& recipe = module.dense.recipe;
  const auto fits = [&](BlockSize block) {
    return block.rows > 0 && block.columns > 0 &&
           scales.shape == with_last_axes(module.dense.shape, 2,
                                          {ceil_div(recipe.rows, block.rows),
                                           ceil_div(recipe.columns, block.columns)});
  };
  if (scales.elements() == 1 || fits({whole_axis, whole_axis})) return {whole_axis, whole_axis};
  if (fits({1, whole_axis}) || scales.shape == with_last_axes(module.dense.shape, 1, {}))
    return {1, whole_axis};

  std::set<BlockSize> blocks;
  for (const Json* scheme : module.description().weight_schemes) {
    blocks.insert({1, (*scheme)["group_size"].count().value_or(0)});
    const auto sides = (*scheme)["block_structure"].items();
    if (sides.size() == 2)
      blocks.insert({sides[0].count().value_or(0), sides[1].count().value_or(0)});
  }
  if (module.options().block_size && fits(*module.options().block_size))
    blocks = {*module.options().block_size};
  std::erase_if(blocks, [&](BlockSize block) { return !fits(block); });
  if (blocks.size() != 1) {
    module.refuse(blocks.empty() ? Code::scale_shape : Code::ambiguous_layout,
                  "{} group size in the config explains its scale {} for a weight of {}; pass "
                  "--block-size 1xN",
                  blocks.empty() ? "no" : "more than one", shape_text(scales.shape),
                  shape_text(module.dense.shape));
  }
  return *blocks.begin();
}

/// Zero points are packed like the codes, but down the columns of their grid.
void read_packed_zeros(const GridTensor& words, const Coding& coding, const Grids& grids) {
  const Rect& cells = grids.cells;
  const u32 per_word = 32 / coding.bits;
  const auto position = [&](u64 row) {
    return coding.packing == Packing::whole_words
               ? row / per_word * 32 + row % per_word * coding.bits
               : row * coding.bits;
  };
  const u64 top = position(cells.row) / 32;
  const u64 bottom = ceil_div(position(cells.row + cells.rows - 1) + coding.bits, 32);
  const std::vector<u8> bytes =
      words.read_bytes(grids.matrix, {top, cells.column, bottom - top, cells.columns});

  for (u64 r = 0; r < cells.rows; ++r) {
    const u64 bit = position(cells.row + r);
    const RowAddress place{static_cast<u32>(bit / 32 - top), 0, static_cast<u16>(bit % 32),
                           static_cast<u16>(coding.bits)};
    const Slice slice{.coding = {Element::integer, Packing::down_columns},
                      .codes = bytes.data(),
                      .pitch = 4 * cells.columns,
                      .row_addresses = &place};
    for (u64 c = 0; c < cells.columns; ++c) {
      grids.zeros[r * cells.columns + c] =
          static_cast<float>(static_cast<i32>(code_at(slice, 0, c)) - coding.offset);
    }
  }
}

void set_grids(Module& module, const StoredTensor& scales, const StoredTensor* zeros) {
  Recipe& recipe = module.dense.recipe;
  const GridTensor grid{&scales, ceil_div(recipe.rows, recipe.block_rows),
                        ceil_div(recipe.columns, recipe.block_columns)};
  GridTensor zero_grid{zeros, grid.rows, grid.columns};
  const bool packed_zeros =
      zeros && zeros->dtype == DType::I32 && recipe.coding.element == Element::integer;
  if (packed_zeros) {
    zero_grid.rows = ceil_div(packed_bytes(recipe.coding, grid.rows), 4);
    module.expect(*zeros, is_integer,
                  with_last_axes(module.dense.shape, 2, {zero_grid.rows, grid.columns}));
  } else if (zeros) {
    module.expect(*zeros, is_signed_integer, scales.shape);
  }
  recipe.has_zeros = zeros != nullptr;
  recipe.load_grids = [grid, zero_grid, packed_zeros, coding = recipe.coding](Grids grids) {
    if (grid.tensor->elements() == 1) grids.matrix = 0;
    grid.read_scales(grids);
    if (packed_zeros) {
      read_packed_zeros(zero_grid, coding, grids);
    } else if (zero_grid.tensor) {
      zero_grid.read(grids.matrix, grids.cells, grids.zeros);
    }
  };
}

}  // namespace

void require_stated_parts(Module& module, const std::string& prefix,
                          std::span<const Json* const> schemes) {
  const auto need = [&](std::string_view part, const auto& calls_for_it) {
    if (schemes.empty() || !std::ranges::all_of(schemes, calls_for_it)) return;
    const std::string name = fmt::format("{}.{}", prefix, part);
    if (!module.scope().weights.find(name)) module.require(name);
  };
  need("weight_zero_point", [](const Json* s) { return (*s)["symmetric"].boolean() == false; });
  need("weight_g_idx", [](const Json* s) { return (*s)["actorder"].string() == "group"; });
}

void take_column_groups(Module& module, const std::string& prefix, u64 groups) {
  const StoredTensor* table = module.take(prefix, ".weight_g_idx");
  if (!table) return;
  Recipe& recipe = module.dense.recipe;
  module.expect(*table, is_signed_integer, {recipe.columns});
  const bool in_use = all_pieces(*table, [&](std::span<const u8> piece) {
    for (u64 i = 0; i < piece.size() / dtype_width(table->dtype); ++i) {
      if (integer_at(table->dtype, piece.data(), i) == -1) return false;
    }
    return true;
  });
  if (!in_use) return;
  recipe.format += ", act-order";
  recipe.mapped_groups = groups;
  recipe.load_column_groups = [table, groups](u64 first, std::span<u32> out) {
    read_groups(*table, groups, first, out);
  };
}

void recognize_compressed_integers(Module& module) {
  const StoredTensor& codes = module.codes;
  const bool packed = codes.dtype == DType::I32;
  if (!packed && (codes.dtype != DType::I8 || codes.rank() < 2)) return;
  const auto prefix = module.prefix(packed ? ".weight_packed" : ".weight");
  if (!prefix || (!packed && module.description().method != "compressed-tensors")) return;

  module.begin(*prefix + ".weight");
  const StoredTensor* zeros = module.take(*prefix, ".weight_zero_point");
  const StoredTensor& scales = module.require(*prefix, ".weight_scale");
  module.expect(scales, is_dense_float, scales.shape);
  if (packed) {
    const Shape shape = stated_shape(module, module.require(*prefix, ".weight_shape"));
    module.set_rows(packed_coding(module, shape.back()), shape);
  } else {
    module.set_rows({Element::signed_byte, Packing::stream, 8}, codes.shape);
  }

  Recipe& recipe = module.dense.recipe;
  // I8 holds codes of any width.
  require_stated_parts(module, *prefix,
                       module.description().schemes_for(false, packed ? recipe.coding.bits : 0));
  const BlockSize block = find_block(module, scales);
  recipe.block_rows = block.rows;
  recipe.block_columns = block.columns;
  recipe.format =
      fmt::format("compressed-tensors int{}{}, group {}x{}{}", recipe.coding.bits,
                  recipe.coding.packing == Packing::whole_words ? " (old packing)" : "",
                  group_text(block.rows, recipe.rows), group_text(block.columns, recipe.columns),
                  zeros ? ", zero points" : "");
  set_grids(module, scales, zeros);
  take_column_groups(module, *prefix, ceil_div(recipe.columns, block.columns));
}

}  // namespace unquant
