// compressed-tensors, the format of llm-compressor. Its FP8, MXFP4 and NVFP4 have the common names;
// this file has its config, its optional parts, and its integers.
//
//   P.weight_packed       I32 [N, K*b/32]   a stream along each row: q = field - 2^(b-1)
//   P.weight_shape        [2]               N and K; or else no packing, and P.weight is I8 [N, K]
//   P.weight_scale        float             one value, [N, 1], [N, G], or a grid of blocks
//   P.weight_zero_point   optional          packed like the codes but down the columns, or I8
//   P.weight_g_idx        optional, [K]     the group of each column
//
//   W[n,k] = (q[n,k] - z[n,g]) * scale[n,g]
//
// Defined by vllm-project/compressed-tensors, compressors/pack_quantized/.
#include <algorithm>
#include <set>

#include "formats/descriptors.h"
#include "formats/weight.h"

namespace unquant::compressed_tensors {
namespace {

using Schemes = std::vector<const Json*>;

/// Early releases called it SparseML.
bool is_its_method(const Description& about) {
  return is_one_of(about.method, {"compressed-tensors", "sparseml"});
}

/// The `weights` settings of the config's groups.
Schemes all_schemes(const Description& about) {
  Schemes schemes;
  for (const auto& [name, group] : about.setting("config_groups").members()) {
    if (group["weights"].is_object()) schemes.push_back(&group["weights"]);
  }
  return schemes;
}

u64 bits_of(const Json& scheme) { return stated_count(scheme["num_bits"], "num_bits").value_or(8); }

/// Those for integers, or for floats, of one width or (0) of any.
Schemes schemes_for(const Description& about, bool floats, u64 bits = 0) {
  Schemes schemes = all_schemes(about);
  std::erase_if(schemes, [&](const Json* scheme) {
    return (lowercase((*scheme)["type"].string()) == "float") != floats ||
           (bits != 0 && bits_of(*scheme) != bits);
  });
  return schemes;
}

void describe(Description& about, Findings& /*findings*/) {
  for (const auto& [name, group] : about.setting("config_groups").members())
    about.partly_dense |= group["format"].string() == "dense";
  const Schemes schemes = all_schemes(about);
  for (const Json* scheme : schemes) {
    if ((*scheme)["num_bits"].count() != 8 || lowercase((*scheme)["type"].string()) == "int")
      continue;
    about.add_block_size("block_structure", (*scheme)["block_structure"]);
    // Other producers borrow these keys for MXFP8, which explains itself and must not displace the
    // default block.
    const Json& group = (*scheme)["group_size"];
    if (about.method != "modelopt" && group.is_set() && group.number() != -1)
      about.add_block_size("group_size", Json(1.0), group);
  }
  const bool cache_only =
      is_its_method(about) && schemes.empty() && !about.setting("kv_cache_scheme").is_null();
  about.stored_dense |= cache_only || about.word("format") == "dense";
}

std::string refusal(const Description& about) {
  if (!is_its_method(about)) return {};
  const auto known = [](std::string_view format) {
    return is_one_of(format, {"", "dense", "float-quantized", "naive-quantized", "int-quantized",
                              "pack-quantized", "mixed-precision", "nvfp4-pack-quantized",
                              "mxfp4-pack-quantized", "mxfp8-quantized"});
  };
  if (!known(about.word("format")))
    return "the compressed-tensors format " + quote(about.word("format"));
  for (const auto& [name, group] : about.setting("config_groups").members()) {
    if (!known(group["format"].string()))
      return "the compressed-tensors format " + quote(group["format"].string());
  }
  const std::string_view sparsity = about.setting("sparsity_config")["format"].string();
  if (!is_one_of(sparsity, {"", "dense"})) return "the sparse format " + quote(sparsity);
  for (const auto& [name, group] : about.setting("transform_config")["config_groups"].members()) {
    for (const Json& use : group["apply"].items()) {
      const std::string_view location = use["location"].string();
      if (is_one_of(location, {"weight_input", "weight_output"})) continue;
      return fmt::format("a run-time transform (transform_config, at {})", quote(location));
    }
  }
  return {};
}

/// Refuses a weight that lacks a part which all of `schemes` call for. Without its zero points or
/// its `g_idx` it would decode with no complaint.
void require_stated_parts(Weight& weight, std::string_view module, const Schemes& schemes) {
  const auto need = [&](std::string_view part, const auto& calls_for_it) {
    if (schemes.empty() || !std::ranges::all_of(schemes, calls_for_it)) return;
    if (!weight.scope().weights.position.find(module, part)) weight.require(module, part);
  };
  need(".weight_zero_point",
       [](const Json* s) { return stated_flag((*s)["symmetric"], "symmetric") == false; });
  need(".weight_g_idx",
       [](const Json* s) { return lowercase((*s)["actorder"].string()) == "group"; });
}

void add_column_groups(Weight& weight, std::string_view module) {
  const StoredTensor* table = weight.take(module, ".weight_g_idx");
  if (!table) return;
  weight.expect(*table, is_signed_integer, {weight.recipe.columns});
  // The library fills it with -1 until it is used. A -1 among other entries is damage.
  const bool unused = all_pieces(*table, [](std::span<const u8> piece) {
    return std::ranges::all_of(piece, [](u8 byte) { return byte == 0xFF; });
  });
  if (unused) return;
  weight.recipe.format += ", act-order";
  weight.recipe.add_vector(Role::column_groups, *table);
}

/// FP8 weights may have the same optional parts as integers.
void amend_fp8(Weight& weight, std::string_view module) {
  if (weight.recipe.coding.bits != 8) return;
  require_stated_parts(weight, module, schemes_for(weight.about(), true, 8));
  if (const StoredTensor* zeros = weight.take(module, ".weight_zero_point")) {
    weight.expect(
        *zeros, [](DType t) { return is_fp8(t) || is_dense_float(t) || is_integer(t); },
        weight.recipe.find(Role::scale)->tensor->shape);
    weight.recipe.add_grid(Role::zero_point, *zeros);
  }
  add_column_groups(weight, module);
}

/// Up to 0.17 a word held only whole fields; from 0.18 the stream runs on.
bool packs_whole_words(const Weight& weight, u32 bits, u64 columns) {
  if (32 % bits == 0 || columns <= 32 / bits) return false;
  const u64 words = weight.codes().shape.back();
  const bool old_fits = ceil_div(columns, 32 / bits) == words;
  if (!old_fits || ceil_div(columns * bits, 32) != words) return old_fits;
  const std::string version = weight.about().word("version");
  const auto numbers = split(version, '.');
  const auto minor = numbers.size() > 1 ? parse_count(numbers[1]) : std::nullopt;
  if (!minor)
    weight.refuse(Code::ambiguous_layout,
                  "both {}-bit packings fit its shape, and the config has no version", bits);
  return numbers[0] == "0" && *minor < 18;
}

Coding packed_coding(const Weight& weight, u64 columns) {
  const u64 words = weight.codes().shape.back();
  const auto fits = [&](u64 bits) {
    return bits <= 8 &&
           (ceil_div(columns * bits, 32) == words || ceil_div(columns, 32 / bits) == words);
  };
  std::set<u64> widths;
  for (const Json* scheme : schemes_for(weight.about(), false)) widths.insert(bits_of(*scheme));
  if (all_schemes(weight.about()).empty()) widths = {1, 2, 3, 4, 5, 6, 7, 8};
  std::erase_if(widths, std::not_fn(fits));
  if (widths.empty())
    weight.refuse(Code::bad_layout, "no width in the config packs {} columns into {} words",
                  columns, words);
  if (widths.size() > 1) {
    weight.refuse(Code::ambiguous_layout,
                  "{} and {} bits both fit its shape; pass a --config that has one",
                  *widths.begin(), *widths.rbegin());
  }
  const auto bits = static_cast<u32>(*widths.begin());
  return {Element::integer,
          packs_whole_words(weight, bits, columns) ? Packing::whole_words : Packing::stream, bits,
          1 << (bits - 1)};
}

Shape stated_shape(const Weight& weight, const StoredTensor& stated) {
  const StoredTensor& codes = weight.codes();
  const Shape& packed = codes.shape;
  if (packed.size() < 2) weight.refuse(Code::bad_layout, "weight_packed is {}", codes.type_text());
  // For stacked experts it may describe one of them.
  const size_t rank = stated.elements() == 2 ? 2 : packed.size();
  weight.expect(stated, is_integer, {rank});
  Shape shape = packed;
  std::ranges::copy(read_integers(stated), std::span(shape).last(rank).begin());
  if (!std::equal(shape.begin(), shape.end() - 1, packed.begin()) ||
      shape.back() / 32 > packed.back() || codes.bytes == 0)
    weight.refuse(Code::bad_layout, "weight_shape says {}, which does not fit codes of {}",
                  shape_text(shape), codes.type_text());
  return shape;
}

BlockSize find_block(const Weight& weight, const StoredTensor& scales) {
  const Recipe& recipe = weight.recipe;
  const auto fits = [&](BlockSize block) {
    return block.rows > 0 && block.columns > 0 &&
           scales.shape == with_last_axes(weight.shape, 2,
                                          {ceil_div(recipe.rows, block.rows),
                                           ceil_div(recipe.columns, block.columns)});
  };
  if (scales.elements() == 1 || fits({whole_axis, whole_axis})) return {whole_axis, whole_axis};
  if (fits({1, whole_axis}) || scales.shape == with_last_axes(weight.shape, 1, {}))
    return {1, whole_axis};

  std::set<BlockSize> blocks;
  for (const Json* scheme : all_schemes(weight.about())) {
    blocks.insert({1, (*scheme)["group_size"].count().value_or(0)});
    const auto sides = (*scheme)["block_structure"].items();
    if (sides.size() == 2)
      blocks.insert({sides[0].count().value_or(0), sides[1].count().value_or(0)});
  }
  if (weight.options().block_size && fits(*weight.options().block_size))
    blocks = {*weight.options().block_size};
  std::erase_if(blocks, std::not_fn(fits));
  if (blocks.size() != 1) {
    weight.refuse(blocks.empty() ? Code::scale_shape : Code::ambiguous_layout,
                  "{} group size in the config explains its scale {} for a weight of {}; pass "
                  "--block-size 1xN",
                  blocks.empty() ? "no" : "more than one", shape_text(scales.shape),
                  shape_text(weight.shape));
  }
  return *blocks.begin();
}

void add_zero_points(Weight& weight, const StoredTensor& zeros, const StoredTensor& scales) {
  const Coding& coding = weight.recipe.coding;
  Parameter& grid = weight.recipe.add_grid(Role::zero_point, zeros);
  if (zeros.dtype != DType::I32 || coding.element != Element::integer)
    return weight.expect(zeros, is_signed_integer, scales.shape);
  grid.layout = Layout::packed_columns;
  grid.coding = coding;
  weight.expect(zeros, is_integer,
                with_last_axes(weight.shape, 2,
                               {ceil_div(packed_bytes(coding, grid.rows), 4), grid.columns}));
}

void recognize_integers(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  const bool packed = codes.dtype == DType::I32;
  if (!packed && (codes.dtype != DType::I8 || codes.rank() < 2)) return;
  const auto module = weight.module(packed ? ".weight_packed" : ".weight");
  if (!module || (!packed && !is_its_method(weight.about()))) return;

  weight.begin(*module, ".weight");
  const StoredTensor* zeros = weight.take(*module, ".weight_zero_point");
  const StoredTensor& scales = weight.require(*module, ".weight_scale");
  weight.expect(scales, is_dense_float, scales.shape);
  if (packed) {
    const Shape shape = stated_shape(weight, weight.require(*module, ".weight_shape"));
    weight.set_rows(packed_coding(weight, shape.back()), shape);
  } else {
    weight.set_rows({Element::signed_byte, Packing::stream, 8}, codes.shape);
  }

  Recipe& recipe = weight.recipe;
  // I8 holds codes of any width.
  require_stated_parts(weight, *module,
                       schemes_for(weight.about(), false, packed ? recipe.coding.bits : 0));
  const BlockSize block = find_block(weight, scales);
  weight.set_scales(scales, block);
  if (zeros) add_zero_points(weight, *zeros, scales);
  recipe.format =
      fmt::format("compressed-tensors int{}{}, group {}x{}{}", recipe.coding.bits,
                  recipe.coding.packing == Packing::whole_words ? " (old packing)" : "",
                  group_text(block.rows, recipe.rows), group_text(block.columns, recipe.columns),
                  zeros ? ", zero points" : "");
  add_column_groups(weight, *module);
}

}  // namespace

Family family() {
  return {
      .name = "compressed-tensors",
      .summary = "integers of 1 to 8 bits, FP8, MXFP8, MXFP4 and NVFP4",
      .methods = {"compressed-tensors", "sparseml"},
      .method_keys = {"config_groups", "sparsity_config"},
      .codes = {"weight_packed"},
      .code_suffixes = {"_packed"},
      .parts = {"weight_zero_point", "weight_g_idx"},
      .run_time_extras = {"weight_shape"},
      .describe = describe,
      .refusal = refusal,
      .recognize = recognize_integers,
      .amend = amend_fp8,
  };
}

}  // namespace unquant::compressed_tensors
