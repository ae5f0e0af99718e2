// bitsandbytes: nibbles through a stored table, in blocks over the flattened weight; and LLM.int8.
#include <algorithm>
#include <array>
#include <numeric>

#include "decode/floats.h"
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

constexpr u64 nested_codes = 256;

/// The scale of each block, which may itself be quantized.
struct BlockScales {
  const StoredTensor* absmax = nullptr;
  const StoredTensor* nested_absmax = nullptr;
  const StoredTensor* nested_table = nullptr;
  u64 nested_block = 0;
  float nested_offset = 0;

  void read(u64 first, std::span<float> out) const {
    if (!nested_absmax) return read_floats(*absmax, first, out);
    const auto codes =
        GridTensor{absmax, 1, absmax->elements()}.read_bytes(0, {0, first, 1, out.size()});
    std::array<float, nested_codes> table{};
    read_floats(*nested_table, 0, table);
    const u64 first_outer = first / nested_block;
    std::vector<float> outer(ceil_div(first + out.size(), nested_block) - first_outer);
    read_floats(*nested_absmax, first_outer, outer);
    for (u64 i = 0, block = 0; i < out.size(); ++block) {
      const u64 stop = std::min<u64>((first_outer + block + 1) * nested_block - first, out.size());
      for (; i < stop; ++i) out[i] = table[codes[i]] * outer[block] + nested_offset;
    }
  }
};

BlockScales take_scales(Module& module, const Json& state, u64 blocks) {
  const std::string& name = module.codes.name;
  BlockScales scales{&module.require(name, ".absmax")};
  if (!state.has("nested_blocksize") && !module.peek(name, ".nested_absmax")) {
    module.expect(*scales.absmax, is_dense_float, {blocks});
    return scales;
  }
  scales.nested_absmax = &module.require(name, ".nested_absmax");
  scales.nested_table = &module.require(name, ".nested_quant_map");
  const auto block = state["nested_blocksize"].count();
  const auto offset = state["nested_offset"].number();
  if (!block || !offset)
    module.refuse(Code::bad_layout, "its quant_state lacks nested_blocksize or nested_offset");
  scales.nested_block = *block;
  scales.nested_offset = static_cast<float>(*offset);
  module.expect(*scales.absmax, [](DType t) { return t == DType::U8; }, {blocks});
  module.expect(*scales.nested_absmax, is_dense_float, {ceil_div(blocks, *block)});
  module.expect(*scales.nested_table, is_dense_float, {nested_codes});
  return scales;
}

/// Transposing needs real rows. Blocks may cross those, so the grid is the finest that fits both.
void set_conv1d(Module& module, const BlockScales& scales, u64 block) {
  Recipe& recipe = module.dense.recipe;
  if (module.dense.shape.size() != 2 || recipe.columns % 2 != 0) {
    module.refuse(Code::unsupported, "a Conv1D weight of odd width is not supported");
  }
  module.transpose();
  recipe.block_rows = 1;
  recipe.block_columns = std::gcd(block, recipe.columns);
  recipe.load_grids = [scales, block, columns = recipe.columns,
                       cell = recipe.block_columns](const Grids& grids) {
    const Rect& cells = grids.cells;
    const auto block_of = [&](u64 r, u64 c) {
      return ((cells.row + r) * columns + (cells.column + c) * cell) / block;
    };
    const u64 first = block_of(0, 0);
    std::vector<float> values(block_of(cells.rows - 1, cells.columns - 1) - first + 1);
    scales.read(first, values);
    for (u64 r = 0; r < cells.rows; ++r) {
      for (u64 c = 0; c < cells.columns; ++c)
        grids.scales[r * cells.columns + c] = values[block_of(r, c) - first];
    }
  };
}

void recognize_4_bit(Module& module, std::string_view kind) {
  const StoredTensor& codes = module.codes;
  module.begin(codes.name);
  const Json state =
      read_json(module.require(fmt::format("{}.quant_state.bitsandbytes__{}", codes.name, kind)));
  const StoredTensor& table = module.require(codes.name, ".quant_map");
  module.expect(table, is_dense_float, {16});

  Shape shape;
  for (const Json& size : state["shape"].items()) shape.push_back(size.count().value_or(0));
  const u64 elements = checked_product(shape).value_or(0);
  const auto block = state["blocksize"].count();
  if (!block || shape.empty() || shape.size() > max_rank || elements == 0 ||
      ceil_div(elements, 2) != codes.bytes) {
    module.refuse(Code::bad_layout, "its quant_state (shape {}) does not describe {}",
                  shape_text(shape), count_of(codes.bytes, "byte"));
  }
  const BlockScales scales = take_scales(module, state, ceil_div(elements, *block));

  module.set_rows({Element::table, Packing::high_first, 4}, shape);
  Recipe& recipe = module.dense.recipe;
  recipe.format = fmt::format("bitsandbytes {}, block {}{}", kind, *block,
                              scales.nested_absmax ? ", nested" : "");
  recipe.load_table = [&table](std::span<float> out) { read_floats(table, 0, out); };
  if (module.description().is_conv1d(module.prefix(".weight").value_or(""))) {
    return set_conv1d(module, scales, *block);
  }
  recipe.matrices = recipe.rows = 1;
  recipe.columns = elements;
  recipe.pitch = codes.bytes;
  recipe.block_columns = *block;
  recipe.load_grids = [scales](const Grids& grids) {
    scales.read(grids.cells.column, grids.scales);
  };
}

void recognize_8_bit(Module& module, const std::string& prefix) {
  const StoredTensor& codes = module.codes;
  module.begin(codes.name);
  const StoredTensor* format = module.take(prefix, ".weight_format");
  const StoredTensor& scales = module.require(prefix, ".SCB");
  if (format && !all_zero(*format)) {
    module.refuse(Code::unsupported, "its weight_format is a GPU tiling, which is not supported");
  }
  if (codes.rank() != 2)
    module.refuse(Code::bad_layout, "LLM.int8 codes cannot be {}", codes.type_text());
  module.expect(scales, is_dense_float, {codes.shape[0]});

  module.set_rows({Element::signed_byte, Packing::stream, 8}, codes.shape);
  if (module.description().is_conv1d(prefix)) module.transpose();
  Recipe& recipe = module.dense.recipe;
  recipe.format = "bitsandbytes int8";
  recipe.block_rows = 1;
  recipe.load_grids = [grid = GridTensor{&scales, recipe.rows, 1}](const Grids& grids) {
    grid.read_scales(grids);
  };
  // The library multiplies by 1/127 last; folding that into the scale would change the last bit.
  recipe.load_column_factors = [](u64, std::span<float> out) {
    std::ranges::fill(out, 1.0F / 127);
  };
}

/// Whether the config says that packed bytes are labelled as this float column is.
bool looks_packed(const Module& module) {
  const StoredTensor& codes = module.codes;
  return codes.shape[0] > 1 && codes.name.ends_with(".weight") &&
         parse_output_type(module.description().word("bnb_4bit_quant_storage")) == codes.dtype;
}

}  // namespace

void recognize_bitsandbytes(Module& module) {
  const StoredTensor& codes = module.codes;
  if (codes.dtype == DType::I8) {
    const auto prefix = module.prefix(".weight");
    if (prefix && (module.peek(*prefix, ".SCB") || module.description().method == "bitsandbytes")) {
      return recognize_8_bit(module, *prefix);
    }
  }
  // The packed bytes may be labelled as any type, so only the siblings tell.
  if (codes.rank() != 2 || std::min(codes.shape[0], codes.shape[1]) != 1) return;
  const auto has = [&](const char* part) {
    return module.peek(codes.name, part) || module.is_lost(codes.name, part);
  };
  if (has(".quant_state.bitsandbytes__fp4")) return recognize_4_bit(module, "fp4");
  if (has(".quant_state.bitsandbytes__nf4") || has(".absmax") || has(".quant_map") ||
      looks_packed(module)) {
    recognize_4_bit(module, "nf4");
  }
}

}  // namespace unquant
