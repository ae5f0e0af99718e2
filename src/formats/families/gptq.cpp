// GPTQ, as AutoGPTQ, GPTQModel and auto-round write it: b-bit codes, stored transposed.
//
//   P.qweight   I32 [K*b/32, N]   a stream down each column; the words may be of other sizes
//   P.qzeros    I32 [G, N*b/32]   a stream along each row; v1 stores z - 1, and v2 stores z
//   P.scales    float [G, N]
//   P.g_idx     I32 [K]           optional: the group of each input (act-order)
//
//   W[n,k] = (q[k,n] - z[g,n]) * scales[g,n],  where g = g_idx[k], or k / group_size
//
// Defined by AutoGPTQ/AutoGPTQ, auto_gptq/nn_modules/qlinear/qlinear_cuda.py.
#include <algorithm>
#include <array>
#include <cstring>

#include "formats/descriptors.h"
#include "formats/weight.h"
#include "kernels/element.h"

namespace unquant::gptq {
namespace {

enum class Version : u8 { v1, v2 };

/// A setting from the config, or else from the header, where AutoGPTQ repeats it.
Json stated(const Description& about, std::string_view key, std::string_view other_spelling = {}) {
  const Json& setting = about.setting(key, other_spelling);
  if (!setting.is_null()) return setting;
  const std::string_view text = about.metadata_value(fmt::format("gptq_{}", key));
  return text.empty() || text == "None" ? Json() : Json(std::string(text));
}

void describe(Description& about, Findings& /*findings*/) {
  about.group_size = stated(about, "group_size", "q_group_size");
  about.group_size_varies =
      !about.setting("dynamic").is_null() || !about.setting("extra_config").is_null();

  // GPTQModel writes FP8 too, with scales that divide, and its overrides may change the block.
  about.reciprocal_scales = about.word("weight_scale_semantics") == "inverse";
  for (const auto& [pattern, overrides] : about.setting("dynamic").members())
    about.add_block_size("weight_block_size", overrides["weight_block_size"]);
}

std::string auto_round_refusal(const Description& about) {
  const std::string packing = stated_word(about.setting("packing_format"), "packing_format");
  if (!is_one_of(packing, {"", "auto_round", "auto_round:auto_gptq", "auto_round:gptq",
                           "auto_round:gptqmodel", "auto_round:auto_awq", "auto_round:awq"}))
    return "auto-round's " + quote(packing);
  if (const std::string type = about.word("data_type"); !type.empty() && !type.starts_with("int"))
    return "auto-round's data type " + quote(type);
  return about.setting("act_bits").count().value_or(16) <= 8
             ? "auto-round with quantized activations"
             : "";
}

/// GPTQ's tools write AWQ too, with the same keys, and their oldest configs name no method.
std::string refusal(const Description& about) {
  for (const auto& [pattern, overrides] : about.setting("dynamic").members()) {
    if (overrides["weight_scale_semantics"].is_set() && !about.reciprocal_scales)
      return "weight_scale_semantics for only some layers";
  }

  if (!is_one_of(about.method, {"", "gptq", "awq", "auto-round", "auto_round"})) return {};
  for (const auto& [key, format] :
       {std::pair("checkpoint_format",
                  stated_word(about.setting("checkpoint_format"), "checkpoint_format")),
        {"format", stated_word(about.setting("format"), "format")},
        {"gptq_checkpoint_format", std::string(about.metadata_value("gptq_checkpoint_format"))}}) {
    if (!is_one_of(format, {"", "gptq", "gptq_v2", "gptq_p", "gemm"}))
      return fmt::format("the layout {} ({})", quote(format), key);
  }
  if (stated_flag(about.setting("is_marlin_format"), "is_marlin_format") == true)
    return "Marlin (is_marlin_format)";
  const std::string version = about.word("version");
  if (is_one_of(version, {"gemv", "gemv_fast", "gemvfast", "marlin"}) ||
      about.word("backend") == "llm-awq")
    return "AWQ version " + quote(version);

  return auto_round_refusal(about);
}

/// With static groups, act-order changes only how the codes were chosen.
bool needs_g_idx(const Description& about) {
  return stated_flag(stated(about, "desc_act"), "desc_act") == true &&
         stated_flag(about.setting("static_groups"), "static_groups") != true;
}

/// AWQ's GEMV layouts have the same names, and may come without a config.
void refuse_gemv(const Weight& weight, const StoredTensor& scales, const StoredTensor& zeros) {
  const Shape& codes = weight.codes().shape;
  const bool by_output = scales.shape[0] == codes[0] && scales.shape[1] != codes[1] &&
                         zeros.shape == Shape{codes[0], scales.shape[1] / 8};
  if (by_output || (weight.codes().dtype == DType::I16 && zeros.dtype == DType::F16))
    weight.refuse(Code::unsupported, "AWQ's gemv layouts are not supported");
}

u32 find_bits(const Weight& weight, const StoredTensor& zeros) {
  const u64 outputs = weight.codes().shape[1];
  const auto fits = [&](u64 bits) {
    return zeros.rank() == 2 && bits >= 1 && bits <= 8 &&
           ceil_div(outputs * bits, dtype_bits(zeros.dtype)) == zeros.shape[1];
  };
  // Widths can differ by module, so the config only breaks ties among very narrow layers.
  u64 bits = stated(weight.about(), "bits", "w_bit").count().value_or(4);
  for (u64 other = 8; !fits(bits) && other >= 1; --other) bits = other;
  if (!fits(bits))
    weight.refuse(Code::bad_layout, "no width explains qzeros of {} for {} outputs",
                  zeros.type_text(), outputs);
  if (bits != 2 && bits != 3 && bits != 4 && bits != 8)
    weight.refuse(Code::unsupported, "GPTQ at {} bits is not supported", bits);
  return static_cast<u32>(bits);
}

Version stated_version(const Weight& weight, u32 bits) {
  const Description& about = weight.about();
  const std::string format = lowercase(stated(about, "checkpoint_format", "format").string());
  if (format == "gptq_p" && bits == 3)
    weight.refuse(Code::unsupported,
                  "gptq_p splits 3-bit codes into planes, which is not supported");
  const bool v2 = is_one_of(format, {"gptq_v2", "gptq_p"}) ||
                  is_one_of(about.word("packing_format"), {"auto_round", "auto_round:gptqmodel"});
  return v2 ? Version::v2 : Version::v1;
}

/// GPTQModel before 7 did not subtract one from each 3-bit zero point, but a wrong constant.
void refuse_old_three_bit(const Weight& weight, const StoredTensor& zeros) {
  const Json& quantizer = weight.about().setting("meta")["quantizer"];
  const auto is_old = [](const Json& entry) {
    const std::string_view text = entry.string();
    constexpr std::string_view tool = "gptqmodel:";
    return text.starts_with(tool) &&
           parse_count(text.substr(tool.size(), text.find('.') - tool.size())).value_or(0) < 7;
  };
  // How that bug stored symmetric zero points, which identifies files that do not name a writer.
  constexpr std::array<u32, 3> symmetric{0x0000'0000, 0xB6DB'6DB7, 0x4924'9249};
  const std::string start = zeros.file->read_text(zeros.offset, std::min<u64>(zeros.bytes, 12));
  const bool telltale = start.size() == 12 && std::memcmp(start.data(), symmetric.data(), 12) == 0;
  if (telltale || is_old(quantizer) || std::ranges::any_of(quantizer.items(), is_old))
    weight.refuse(Code::unsupported,
                  "3-bit zero points from GPTQModel before 7.0 are not supported");
}

Version choose_version(const Weight& weight, const StoredTensor& zeros, u32 bits) {
  const std::string_view assumed = weight.options().assumed("gptq");
  Version version = stated_version(weight, bits);
  if (!assumed.empty()) version = assumed == "v1" ? Version::v1 : Version::v2;
  if (bits == 3 && version == Version::v1) refuse_old_three_bit(weight, zeros);
  if (!assumed.empty() || zeros.bytes == 0) return version;

  const u32 other_symmetric = (1U << (bits - 1)) - (version == Version::v1 ? 0 : 1);
  const bool mislabelled = all_pieces(zeros, [&](std::span<const u8> piece) {
    for (u64 i = 0; i < piece.size() * 8 / bits; ++i) {
      if (stream_field(piece.data(), i, bits) != other_symmetric) return false;
    }
    return true;
  });
  if (mislabelled) {
    const auto [said, seen] =
        version == Version::v1 ? std::pair("v1", "v2") : std::pair("v2", "v1");
    weight.refuse(Code::ambiguous_layout,
                  "it counts as GPTQ {0}, but every zero point is stored as {2}, as in symmetric "
                  "{1}; pass --assume gptq={1} (or gptq={0} to insist)",
                  said, seen, other_symmetric);
  }
  return version;
}

void add_zero_points(Recipe& recipe, const StoredTensor& zeros, Version version) {
  Parameter& grid = recipe.add_grid(Role::zero_point, zeros);
  grid.rows = zeros.shape[0];
  grid.layout = Layout::packed_rows;
  grid.coding = {Element::integer, Packing::stream, recipe.coding.bits};
  // v1 writers subtract one from every field of a word at once, so a borrow crosses fields. Only
  // 3-bit fields, which cross words, are done one by one.
  if (version == Version::v1)
    grid.transform =
        recipe.coding.bits == 3 ? Transform::plus_one_in_fields : Transform::plus_one_in_words;
}

/// Whether the config gives `module` a bias, which loaders then expect even if it is zero.
bool config_asks_for_bias(const Config& config, std::string_view module) {
  const auto says = [&](std::string_view key) { return config.model_setting(key).is_set(); };
  return says("use_bias") ||
         (says("attention_bias") && contains_any(module, {"attn", "attention"})) ||
         (says("mlp_bias") && contains(module, "mlp"));
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (!is_signed_integer(codes.dtype)) return;
  const auto module = weight.module(".qweight");
  if (!module) return;
  weight.begin(*module, ".weight");
  const StoredTensor* g_idx = weight.take(*module, ".g_idx");
  const StoredTensor& scales = weight.require(*module, ".scales");
  const StoredTensor& zeros = weight.require(*module, ".qzeros");
  if (codes.rank() != 2 || scales.rank() != 2 || codes.bytes == 0 || scales.bytes == 0) {
    weight.refuse(Code::bad_layout, "qweight {} and scales {} are no GPTQ matrices",
                  codes.type_text(), scales.type_text());
  }

  refuse_gemv(weight, scales, zeros);
  const u64 outputs = codes.shape[1];
  const u64 groups = scales.shape[0];
  weight.expect(scales, is_dense_float, {groups, outputs});
  const u32 bits = find_bits(weight, zeros);
  weight.expect(zeros, is_signed_integer, {groups, zeros.shape[1]});
  const u64 word_bits = dtype_bits(codes.dtype);
  u64 inputs = codes.shape[0] * word_bits / bits;
  if (g_idx) {
    if (ceil_div(g_idx->elements() * bits, word_bits) == codes.shape[0]) inputs = g_idx->elements();
    weight.expect(*g_idx, is_integer, {inputs});
    if (groups > 1 && all_zero(*g_idx)) g_idx = nullptr;  // Some writers leave it unset.
  } else if (groups > 1 && needs_g_idx(weight.about())) {
    weight.refuse(Code::missing_part, "the config says desc_act, but its g_idx is missing");
  }
  if (inputs > UINT32_MAX) weight.refuse(Code::unsupported, "it has more than 2^32 inputs");
  const u64 group_size = g_idx ? ceil_div(inputs, groups) : find_group_size(weight, inputs, groups);
  const Version version = choose_version(weight, zeros, bits);

  weight.set_rows({Element::integer, Packing::down_columns, bits}, {inputs, outputs});
  if (!weight.about().is_conv1d(*module)) weight.transpose();
  Recipe& recipe = weight.recipe;
  recipe.format = fmt::format("gptq {}, {}-bit, {}", version == Version::v1 ? "v1" : "v2", bits,
                              group_text(group_size, inputs));
  recipe.word_bytes = static_cast<u32>(word_bits / 8);
  recipe.pitch = outputs * recipe.word_bytes;
  weight.set_scales(scales, {group_size, 1}).rows = groups;
  add_zero_points(recipe, zeros, version);
  if (g_idx) recipe.add_vector(Role::row_groups, *g_idx);
  weight.prefers_f16 = scales.dtype == DType::F16;

  // AutoGPTQ gave every layer a bias. Conv1D layers really have one.
  const StoredTensor* bias = weight.peek(*module, ".bias");
  if (bias && recipe.transposed && !config_asks_for_bias(weight.about().config, *module) &&
      all_zero(*bias))
    weight.drop(bias);
}

/// Real parameters are called `scales` too, so a sibling or the config must agree.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  if (last_component(tensor.name) != "scales") return std::nullopt;
  const std::string module(module_of(tensor.name));
  const bool is_part =
      scope.weights.find(module + "qzeros") || (tensor.rank() == 2 && scope.about.method == "gptq");
  return is_part ? std::optional(module + "weight") : std::nullopt;
}

u64 bytes_inspected(const Description& about, const StoredTensor& tensor) {
  const std::string_view part = last_component(tensor.name);
  if (about.method == "awq" || !is_one_of(part, {"g_idx", "qzeros", "bias"})) return 0;
  if (part != "bias") return first_piece_bytes;
  // A bias that is all zeros is read to its end.
  return about.weights.find(fmt::format("{}qweight", module_of(tensor.name))) ? 256 * KiB : 0;
}

}  // namespace

Family family() {
  return {
      .name = "GPTQ",
      .summary = "2, 3, 4 and 8 bits, also from auto-round",
      .methods = {"gptq", "auto-round", "auto_round"},
      .keys =
          {
              .read = {"checkpoint_format", "desc_act", "static_groups", "backend", "w_bit",
                       "q_group_size", "zero_point", "pack_dtype", "weight_scale_semantics",
                       "packing_format", "data_type", "act_bits"},
              .tables = {"dynamic", "extra_config"},
              .harmless =
                  {// transformers
                   "sym", "damp_*", "true_sequential", "tokenizer", "dataset", "batch_size",
                   "pad_token_id", "model_seqlen", "max_input_length", "cache_block_outputs",
                   "block_name_to_quantize", "module_name_preceding_first_block",
                   "modules_in_block_to_quantize", "use_cuda_fp16", "*exllama*",
                   // GPTQModel and AutoGPTQ
                   "meta", "method", "lm_head", "pack_impl", "weight_scale_method",
                   "model_name_or_path", "model_file_base_name", "mse", "hessian", "gptaq", "foem",
                   "fallback", "smooth*",
                   // auto-round
                   "autoround_version", "act_*", "enable_*", "static_*", "super_*", "amp", "iters",
                   "lr", "minmax_lr", "nsamples", "seqlen", "gradient_accumulate_steps",
                   "low_gpu_mem_usage", "scale_dtype", "regex_config", "to_quant_block_names",
                   "quant_block_list", "supported_types", "fp8_dtype_flavor", "model_free"},
              .refused = {"is_marlin_format"},
              .values = {{{"format", "checkpoint_format"}, {"gptq", "gptq_v2", "gptq_p"}},
                         {{"pack_dtype"}, {"int8", "int16", "int32", "int64"}},
                         {{"weight_scale_semantics"}, {"inverse"}}},
          },
      .settings_files = {{.name = "quantize_config.json",
                          .telltale_keys = {"quant_method", "bits", "w_bit"}},
                         {"quant_config.json"},
                         {"quantization_config.json"}},
      .metadata_keys = {{"gptq_*"}, {"auto_gptq_version"}},
      .codes = {"qweight"},
      .parts = {"qzeros", "g_idx"},
      .assumptions = {"gptq=v1", "gptq=v2"},
      .describe = describe,
      .refusal = refusal,
      .bytes_inspected = bytes_inspected,
      .recognize = recognize,
      .owner_of = owner_of,
  };
}

}  // namespace unquant::gptq
