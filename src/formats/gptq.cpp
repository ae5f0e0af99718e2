// GPTQ and auto-round: a bit stream down each column, with a scale and zero point for each group
// of rows. The dense weight is the transpose.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "decode/element.h"
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

using Zeros = FormatOptions::GptqZeros;

/// A setting from the config, or else from the header, where AutoGPTQ repeats it.
std::optional<u64> stated_count(const Description& about, std::string_view key,
                                std::string_view old_spelling) {
  const Json& setting = about.config.setting(key, old_spelling);
  if (!setting.is_null()) return setting.count();
  const auto count = parse_count(about.metadata_value(fmt::format("gptq_{}", key)));
  return count == 0 ? std::nullopt : count;
}

/// With static groups, act-order changes only how the codes were chosen.
bool needs_g_idx(const Description& about) {
  const bool in_header = lowercase(about.metadata_value("gptq_desc_act")) == "true";
  return about.config.setting("desc_act").boolean().value_or(in_header) &&
         about.config.setting("static_groups").boolean() != true;
}

/// AWQ's GEMV layouts have the same names, and may come without a config.
void refuse_gemv(const Module& module, const StoredTensor& scales, const StoredTensor& zeros) {
  const Shape& codes = module.codes.shape;
  const bool by_output = scales.shape[0] == codes[0] && scales.shape[1] != codes[1] &&
                         zeros.shape == Shape{codes[0], scales.shape[1] / 8};
  if (by_output || (module.codes.dtype == DType::I16 && zeros.dtype == DType::F16))
    module.refuse(Code::unsupported, "AWQ's gemv layouts are not supported");
}

u32 infer_bits(const Module& module, const StoredTensor& zeros) {
  const u64 outputs = module.codes.shape[1];
  const auto fits = [&](u64 bits) {
    return zeros.rank() == 2 && bits >= 1 && bits <= 8 &&
           ceil_div(outputs * bits, dtype_bits(zeros.dtype)) == zeros.shape[1];
  };
  // Widths can differ by module, so the config only breaks ties among very narrow layers.
  u64 bits = stated_count(module.description(), "bits", "w_bit").value_or(4);
  for (u64 other = 8; !fits(bits) && other >= 1; --other) bits = other;
  if (!fits(bits)) {
    module.refuse(Code::bad_layout, "no width explains qzeros of {} for {} outputs",
                  zeros.type_text(), outputs);
  }
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8) {
    module.refuse(Code::unsupported, "GPTQ at {} bits is not supported", bits);
  }
  return static_cast<u32>(bits);
}

Zeros stated_version(const Module& module, u32 bits) {
  const Description& about = module.description();
  std::string format = about.word("checkpoint_format", "format");
  if (format.empty()) format = about.metadata_value("gptq_checkpoint_format");
  if (format == "gptq_p" && bits == 3) {
    module.refuse(Code::unsupported,
                  "gptq_p splits 3-bit codes into planes, which is not supported");
  }
  const bool v2 = is_one_of(format, {"gptq_v2", "gptq_p"}) ||
                  is_one_of(about.word("packing_format"), {"auto_round", "auto_round:gptqmodel"});
  return v2 ? Zeros::v2 : Zeros::v1;
}

/// GPTQModel before 7 did not subtract one from each 3-bit zero point, but a wrong constant.
void refuse_old_three_bit(const Module& module, const StoredTensor& zeros) {
  const Json& quantizer = module.description().config.setting("meta")["quantizer"];
  const auto is_old = [](const Json& entry) {
    const std::string_view text = entry.string();
    constexpr std::string_view tool = "gptqmodel:";
    return text.starts_with(tool) &&
           parse_count(text.substr(tool.size(), text.find('.') - tool.size())).value_or(0) < 7;
  };
  constexpr std::array<u32, 3> symmetric{0x0000'0000, 0xB6DB'6DB7, 0x4924'9249};
  const std::string start = zeros.file->read_text(zeros.offset, std::min<u64>(zeros.bytes, 12));
  const bool telltale = start.size() == 12 && std::memcmp(start.data(), symmetric.data(), 12) == 0;
  if (telltale || is_old(quantizer) || std::ranges::any_of(quantizer.items(), is_old)) {
    module.refuse(Code::unsupported,
                  "3-bit zero points from GPTQModel before 7.0 are not supported");
  }
}

Zeros choose_version(const Module& module, const StoredTensor& zeros, u32 bits) {
  const Zeros version = module.options().gptq.value_or(stated_version(module, bits));
  if (bits == 3 && version == Zeros::v1) refuse_old_three_bit(module, zeros);
  if (module.options().gptq || zeros.bytes == 0) return version;

  const u32 other_symmetric = (1U << (bits - 1)) - (version == Zeros::v1 ? 0 : 1);
  const bool misliceelled = all_pieces(zeros, [&](std::span<const u8> piece) {
    for (u64 i = 0; i < piece.size() * 8 / bits; ++i) {
      if (stream_field(piece.data(), i, bits) != other_symmetric) return false;
    }
    return true;
  });
  if (misliceelled) {
    const auto [said, seen] = version == Zeros::v1 ? std::pair("v1", "v2") : std::pair("v2", "v1");
    module.refuse(Code::ambiguous_layout,
                  "it counts as GPTQ {0}, but every zero point is stored as {2}, as in symmetric "
                  "{1}; pass --assume gptq={1} (or gptq={0} to insist)",
                  said, seen, other_symmetric);
  }
  return version;
}

/// v1 writers subtract one from every field of a word at once, so a borrow crosses fields.
void add_one_to_fields(std::span<u8> bytes, u32 bits, u64 word_bytes) {
  const u64 ones = UINT64_MAX / ((1U << bits) - 1);
  const auto add = [&]<class Word>(Word) {
    for (size_t i = 0; i < bytes.size(); i += sizeof(Word)) {
      const auto word = static_cast<Word>(load_unaligned<Word>(&bytes[i]) + ones);
      std::memcpy(&bytes[i], &word, sizeof word);
    }
  };
  if (word_bytes == 1) add(u8{});
  if (word_bytes == 2) add(u16{});
  if (word_bytes == 4) add(u32{});
  if (word_bytes == 8) add(u64{});
}

void read_zeros(const StoredTensor& zeros, u32 bits, Zeros version, const Grids& grids) {
  const Coding coding{Element::integer, Packing::stream, bits};
  read_packed_rows(zeros, coding, grids.cells, grids.zeros, [&](std::span<u8> bytes) {
    if (version == Zeros::v1 && bits != 3) add_one_to_fields(bytes, bits, dtype_width(zeros.dtype));
  });
  if (version == Zeros::v1 && bits == 3) {
    for (float& zero : grids.zeros) zero = zero == 7 ? 0 : zero + 1;
  }
}

}  // namespace

u64 infer_group_size(const Module& module, u64 inputs, u64 groups) {
  if (groups <= 1) return whole_axis;
  const Config& config = module.description().config;
  const auto stated = stated_count(module.description(), "group_size", "q_group_size");
  if (stated && ceil_div(inputs, *stated) == groups) return *stated;
  const bool overridden =
      !config.setting("dynamic").is_null() || !config.setting("extra_config").is_null();
  if ((!stated || overridden) && inputs % groups == 0 && std::has_single_bit(inputs / groups)) {
    return inputs / groups;
  }
  module.refuse(Code::scale_shape, "{} inputs do not make {} groups of {}", inputs, groups,
                stated ? std::to_string(*stated) : "any usual size; pass the model's --config");
}

void recognize_gptq(Module& module) {
  const StoredTensor& codes = module.codes;
  if (!is_signed_integer(codes.dtype)) return;
  const auto prefix = module.prefix(".qweight");
  if (!prefix) return;
  module.begin(*prefix + ".weight");
  const StoredTensor* g_idx = module.take(*prefix, ".g_idx");
  const StoredTensor& scales = module.require(*prefix, ".scales");
  const StoredTensor& zeros = module.require(*prefix, ".qzeros");
  if (codes.rank() != 2 || scales.rank() != 2 || codes.bytes == 0 || scales.bytes == 0) {
    module.refuse(Code::bad_layout, "qweight {} and scales {} are no GPTQ matrices",
                  codes.type_text(), scales.type_text());
  }

  refuse_gemv(module, scales, zeros);
  const u64 outputs = codes.shape[1];
  const u64 groups = scales.shape[0];
  module.expect(scales, is_dense_float, {groups, outputs});
  const u32 bits = infer_bits(module, zeros);
  module.expect(zeros, is_signed_integer, {groups, zeros.shape[1]});
  const u64 word_bits = dtype_bits(codes.dtype);
  u64 inputs = codes.shape[0] * word_bits / bits;
  if (g_idx) {
    if (ceil_div(g_idx->elements() * bits, word_bits) == codes.shape[0]) inputs = g_idx->elements();
    module.expect(*g_idx, is_integer, {inputs});
    // Some writers leave it unset.
    if (groups > 1 && all_zero(*g_idx)) g_idx = nullptr;
  } else if (groups > 1 && needs_g_idx(module.description())) {
    module.refuse(Code::missing_part, "the config says desc_act, but its g_idx is missing");
  }
  if (inputs > UINT32_MAX) module.refuse(Code::unsupported, "it has more than 2^32 inputs");
  const u64 group_size =
      g_idx ? ceil_div(inputs, groups) : infer_group_size(module, inputs, groups);
  const Zeros version = choose_version(module, zeros, bits);

  module.set_rows({Element::integer, Packing::down_columns, bits}, {inputs, outputs});
  if (!module.description().is_conv1d(*prefix)) module.transpose();
  Recipe& recipe = module.dense.recipe;
  recipe.format = fmt::format("gptq {}, {}-bit, group {}", version == Zeros::v1 ? "v1" : "v2", bits,
                              group_text(group_size, inputs));
  recipe.word_bytes = static_cast<u32>(word_bits / 8);
  recipe.pitch = outputs * recipe.word_bytes;
  recipe.block_rows = group_size;
  recipe.block_columns = 1;
  recipe.mapped_groups = groups;
  recipe.has_zeros = true;
  recipe.prefers_f16 = scales.dtype == DType::F16;
  recipe.load_grids = [grid = GridTensor{&scales, groups, outputs}, &zeros, bits,
                       version](const Grids& grids) {
    grid.read_scales(grids);
    read_zeros(zeros, bits, version, grids);
  };
  recipe.load_addresses = [g_idx, groups, group_size, bits](u64 first,
                                                            std::span<RowAddress> places) {
    std::vector<u32> mapped(g_idx ? places.size() : 0);
    if (g_idx) read_groups(*g_idx, groups, first, mapped);
    for (size_t i = 0; i < places.size(); ++i) {
      const u64 position = (first + i) * bits;
      places[i] = {static_cast<u32>(position / 32),
                   g_idx ? mapped[i] : static_cast<u32>((first + i) / group_size),
                   static_cast<u16>(position % 32), static_cast<u16>(bits)};
    }
  };

  // AutoGPTQ gave every layer a bias. Conv1D layers really have one.
  const StoredTensor* bias = module.peek(*prefix, ".bias");
  if (bias && recipe.transposed && all_zero(*bias)) module.drop(bias);
}

}  // namespace unquant
