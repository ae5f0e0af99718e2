// EXL2: groups of rows at different widths, streamed down each column, in a permuted order.
#include <algorithm>
#include <array>

#include "decode/cpu/cpu_decoder.h"
#include "decode/floats.h"
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

struct Parts {
  const StoredTensor* codes;
  const StoredTensor* groups;
  const StoredTensor* scale_codes;
  const StoredTensor* scale_maxima;
  const StoredTensor* inverse_permutation;

  u64 group_count() const { return scale_maxima->elements(); }
  u64 inputs() const { return inverse_permutation->elements(); }
};

struct Group {
  u32 bits;
  u64 first_word_row;
  u64 positions;
};

std::vector<Group> read_group_table(const Parts& parts) {
  const auto damaged = [&](std::string_view why) {
    fail(Code::bad_group_table, parts.groups->location(), "{} is damaged: {}",
         quote(parts.groups->name), why);
  };
  std::vector<i64> table = read_integers(*parts.groups, 0, 2 * parts.group_count());
  for (i64& entry : table) entry &= 0xFFFF;  // The kernels read them unsigned.
  const u64 word_rows = parts.codes->shape[0];

  std::vector<Group> groups;
  u64 total = 0;
  for (size_t i = 0; i < table.size(); i += 2) {
    const auto bits = static_cast<u32>(table[i]);
    const auto start = static_cast<u64>(table[i + 1]);
    const u64 end = i + 2 < table.size() ? static_cast<u64>(table[i + 3]) : word_rows;
    if (bits < 2 || bits > 8 || bits == 7)
      damaged(fmt::format("group {} has {} bits", i / 2, bits));
    if ((i == 0 && start != 0) || start >= end || end > word_rows ||
        (end - start) * 32 % bits != 0) {
      damaged(fmt::format("group {} spans rows {} to {} of {}", i / 2, start, end, word_rows));
    }
    groups.push_back({bits, start, (end - start) * 32 / bits});
    total += groups.back().positions;
  }
  if (total != parts.inputs())
    damaged(fmt::format("its groups hold {} inputs, not {}", total, parts.inputs()));
  return groups;
}

void read_places(const Parts& parts, u64 first, std::span<RowAddress> places) {
  const std::vector<Group> groups = read_group_table(parts);
  std::vector<RowAddress> packed;
  packed.reserve(parts.inputs());
  for (u32 g = 0; g < groups.size(); ++g) {
    for (u64 i = 0; i < groups[g].positions; ++i) {
      const u64 bit = i * groups[g].bits;
      packed.push_back({static_cast<u32>(groups[g].first_word_row + bit / 32), g,
                        static_cast<u16>(bit % 32), static_cast<u16>(groups[g].bits)});
    }
  }

  const StoredTensor& table = *parts.inverse_permutation;
  const std::vector<i64> positions = read_integers(table, 0, parts.inputs());
  std::vector<bool> seen(positions.size());
  for (size_t k = 0; k < positions.size(); ++k) {
    const auto position = static_cast<u64>(positions[k]);
    if (position >= seen.size() || seen[position]) {
      fail(Code::bad_group_table, table.location(),
           "{} is no permutation: entry {} is {}, which is {}", quote(table.name), k, positions[k],
           position >= seen.size() ? "out of range" : "taken");
    }
    seen[position] = true;
    if (k >= first && k - first < places.size()) places[k - first] = packed[position];
  }
}

float rounded_to_f16(float value) { return f16_value(F16::round(value)); }

/// The two roundings to F16 are part of the format: the quantizer chose its codes against them.
void read_grids(const Parts& parts, const Grids& grids) {
  const Rect& cells = grids.cells;
  const std::vector<Group> groups = read_group_table(parts);
  std::vector<float> maxima(cells.rows);
  read_floats(*parts.scale_maxima, cells.row, maxima);
  read_packed_rows(*parts.scale_codes, {Element::integer, Packing::stream, 4, -1}, cells,
                   grids.scales);

  std::vector<u16> halves(cells.columns);
  for (u64 r = 0; r < cells.rows; ++r) {
    const auto scales = grids.scales.subspan(r * cells.columns, cells.columns);
    const float unit = rounded_to_f16(maxima[r] / 256);
    for (float& scale : scales) scale = scale * scale * unit;
    cast_floats(DType::F32, scales.data(), scales.size(), DType::F16, halves.data());
    cast_floats(DType::F16, halves.data(), halves.size(), DType::F32, scales.data());
    std::ranges::fill(grids.zeros.subspan(r * cells.columns, cells.columns),
                      static_cast<float>(1U << (groups[cells.row + r].bits - 1)));
  }
}

/// Outputs are padded to a multiple of 32, and only the config knows how many are real.
u64 true_outputs(const Module& module, std::string_view prefix, u64 padded) {
  const Config& config = module.description().config;
  const auto size = [&](std::string_view key) {
    return config.model_setting(key).count().value_or(0);
  };
  const u64 heads = size("num_attention_heads");
  const u64 head_size =
      size("head_dim") > 0 ? size("head_dim") : size("hidden_size") / std::max<u64>(heads, 1);
  const u64 kv_heads = size("num_key_value_heads") > 0 ? size("num_key_value_heads") : heads;

  // A wrapper's own vocab_size can be stale, and experts have a width of their own.
  const std::string_view name = last_component(prefix);
  std::vector<u64> candidates;
  if (name == "lm_head") {
    const StoredTensor* embedding = module.scope().weights.find(
        fmt::format("{}model.embed_tokens.weight", prefix.substr(0, prefix.size() - name.size())));
    candidates = {config.model["text_config"]["vocab_size"].count().value_or(0), size("vocab_size"),
                  embedding && embedding->rank() == 2 ? embedding->shape[0] : 0};
  }
  if (name == "q_proj") candidates = {heads * head_size};
  if (name == "k_proj" || name == "v_proj") candidates = {kv_heads * head_size};
  if (is_one_of(name, {"o_proj", "down_proj", "w2", "c_proj"})) candidates = {size("hidden_size")};
  if (is_one_of(name, {"up_proj", "gate_proj", "w1", "w3", "c_fc"})) {
    candidates = {contains(prefix, ".experts.") ? size("moe_intermediate_size") : 0,
                  size("intermediate_size")};
  }
  const auto fitting =
      std::ranges::find(candidates, padded, [](u64 outputs) { return round_up(outputs, 32); });
  return fitting == candidates.end() ? padded : *fitting;
}

void trim_bias(Module& module, const std::string& prefix, u64 padded, u64 outputs) {
  const StoredTensor* bias = module.peek(prefix, ".bias");
  if (outputs == padded || !bias || bias->shape != Shape{padded} || !is_dense_float(bias->dtype))
    return;
  DenseTensor trimmed{bias->name, {outputs}, plain_recipe(*bias)};
  trimmed.recipe.columns = outputs;
  module.add_companion(std::move(trimmed));
}

}  // namespace

void recognize_exl2(Module& module) {
  const StoredTensor& codes = module.codes;
  if (codes.dtype != DType::I32) return;
  const auto prefix = module.prefix(".q_weight");
  if (!prefix) return;
  module.begin(*prefix + ".weight");
  module.drop(module.peek(*prefix, ".q_perm"));
  const Parts parts{&codes, &module.require(*prefix, ".q_groups"),
                    &module.require(*prefix, ".q_scale"), &module.require(*prefix, ".q_scale_max"),
                    &module.require(*prefix, ".q_invperm")};
  const u64 groups = parts.group_count();
  const u64 inputs = parts.inputs();
  if (codes.rank() != 2 || codes.bytes == 0 || codes.shape[1] % 8 != 0 || groups == 0 ||
      inputs == 0 || inputs > 16 * codes.shape[0] || inputs > UINT32_MAX) {
    module.refuse(Code::bad_layout, "q_weight {} is no EXL2 matrix of {} inputs in {} groups",
                  codes.type_text(), inputs, groups);
  }
  const u64 padded = codes.shape[1];
  module.expect(*parts.groups, [](DType t) { return t == DType::I16; }, {2 * groups});
  module.expect(*parts.scale_codes, [](DType t) { return t == DType::I32; }, {groups, padded / 8});
  module.expect(*parts.scale_maxima, [](DType t) { return t == DType::F16; }, {groups});
  module.expect(*parts.inverse_permutation, is_integer, {inputs});

  const u64 outputs = true_outputs(module, *prefix, padded);
  const auto average_bits =
      static_cast<u32>(std::min<u64>(ceil_div(32 * codes.shape[0], inputs), 8));
  module.set_rows({Element::integer, Packing::down_columns, average_bits}, {inputs, outputs});
  module.transpose();
  Recipe& recipe = module.dense.recipe;
  recipe.format = "exl2";
  recipe.pitch = 4 * padded;
  recipe.block_rows = ceil_div(inputs, groups);
  recipe.block_columns = 1;
  recipe.mapped_groups = groups;
  recipe.permuted = true;
  recipe.has_zeros = true;
  recipe.prefers_f16 = true;
  recipe.load_grids = [parts](const Grids& grids) { read_grids(parts, grids); };
  recipe.load_addresses = [parts](u64 first, std::span<RowAddress> places) {
    read_places(parts, first, places);
  };
  trim_bias(module, *prefix, padded, outputs);
}

}  // namespace unquant
