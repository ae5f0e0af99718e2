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
// Stacked experts X have a leading axis, under the names X_packed or X.weight_packed and so on.
//
// Defined by vllm-project/compressed-tensors, compressors/pack_quantized/.
#include <algorithm>
#include <set>

#include "architecture/names.h"
#include "formats/descriptors.h"
#include "formats/group_targets.h"
#include "formats/weight.h"
#include "kernels/floats.h"

namespace unquant::compressed_tensors {
namespace {

using Schemes = std::vector<const Json*>;

/// Early releases of compressed-tensors gave their method as SparseML.
bool is_its_method(const Description& about) {
  return is_one_of(about.method, {"compressed-tensors", "sparseml"});
}

/// The `weights` settings of the config's groups. Many groups may share a few of those.
struct DistinctSchemes : Schemes {
  explicit DistinctSchemes(const Description& about) {
    for (const auto& [name, group] : about.setting("config_groups").members()) {
      const Json& scheme = group["weights"];
      if (scheme.is_object() &&
          std::ranges::none_of(*this, [&](const Json* other) { return *other == scheme; }))
        push_back(&scheme);
    }
  }
};

const Schemes& all_schemes(const Description& about) { return about.derived<DistinctSchemes>(); }

u64 bits_of(const Json& scheme) { return stated_count(scheme["num_bits"], "num_bits").value_or(8); }

bool is_of_floats(const Json& scheme) { return lowercase(scheme["type"].string()) == "float"; }

/// The schemes for floats, or else for integers, of width `bits`; 0 stands for any width.
Schemes schemes_for(const Description& about, bool floats, u64 bits = 0) {
  Schemes schemes = all_schemes(about);
  std::erase_if(schemes, [&](const Json* scheme) {
    return is_of_floats(*scheme) != floats || (bits != 0 && bits_of(*scheme) != bits);
  });
  return schemes;
}

std::set<u64> integer_widths(const Description& about) {
  std::set<u64> widths;
  for (const Json* scheme : schemes_for(about, false)) widths.insert(bits_of(*scheme));
  return widths;
}

/// Notes what loaders will expect of the set, for `validate`'s serving checks.
void describe_serving(Description& about) {
  const auto groups = about.setting("config_groups").members();
  const auto is_static = [](const Json::Member& group) {
    const Json& dynamic = group.second["input_activations"]["dynamic"];
    return dynamic.boolean() == false || dynamic.string() == "local";
  };
  if (!groups.empty() && std::ranges::all_of(groups, is_static))
    about.activation_scales = ActivationScales::all;
  for (const auto& [name, group] : groups) {
    about.quantizes_by_class |=
        group["weights"].is_object() && group["format"].string() != "dense" &&
        std::ranges::count(group["targets"].items(), "Linear", &Json::string) > 0;
  }
  about.quantizes_every_linear |= about.quantizes_by_class;
}

void describe(Description& about, Findings& /*findings*/) {
  if (is_its_method(about)) describe_serving(about);
  about.says_mxfp4 |= about.word("format") == "mxfp4-pack-quantized";
  for (const auto& [name, group] : about.setting("config_groups").members()) {
    about.partly_dense |= group["format"].string() == "dense";
    about.says_mxfp4 |= group["format"].string() == "mxfp4-pack-quantized";
  }
  const Schemes& schemes = all_schemes(about);
  for (const Json* scheme : schemes) {
    const bool floats = is_of_floats(*scheme);
    about.has_integer_weights |= !floats;
    if (floats && (*scheme)["num_bits"].count() == 4 && (*scheme)["group_size"].count())
      about.fp4_groups.insert(*(*scheme)["group_size"].count());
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

/// Checks sparsity_config and transform_config, which other producers write too.
std::string sparsity_or_transform_refusal(const Description& about) {
  const std::string_view sparsity = about.setting("sparsity_config")["format"].string();
  if (!is_one_of(sparsity, {"", "dense"})) return "the sparse format " + quote(sparsity);
  const Json& transforms = about.setting("transform_config");
  if (transforms.is_set() && !transforms.has("config_groups"))
    return "a run-time transform (transform_config)";
  for (const auto& [name, group] : transforms["config_groups"].members()) {
    for (const Json& use : group["apply"].items()) {
      const std::string_view location = use["location"].string();
      if (is_one_of(location, {"weight_input", "weight_output"})) continue;
      return fmt::format("a run-time transform (transform_config, at {})", quote(location));
    }
  }
  return {};
}

const Names formats{
    "dense",          "float-quantized", "naive-quantized",      "int-quantized",
    "pack-quantized", "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
    "mxfp8-quantized"};

std::string refusal(const Description& about) {
  if (!is_its_method(about)) return sparsity_or_transform_refusal(about);
  const std::string format = about.word("format");
  Names stated{format};
  for (const auto& [name, group] : about.setting("config_groups").members())
    stated.push_back(group["format"].string());
  for (const std::string_view each : stated) {
    if (!each.empty() && !is_among(each, formats))
      return "the compressed-tensors format " + quote(each);
  }
  return sparsity_or_transform_refusal(about);
}

/// Refuses a weight that lacks a part which all of `schemes` call for. Without its zero points or
/// its `g_idx` it would decode with no complaint.
void require_stated_parts(Weight& weight, std::string_view stem, const Schemes& schemes) {
  const auto need = [&](std::string_view part, const auto& calls_for_it) {
    if (schemes.empty() || !std::ranges::all_of(schemes, calls_for_it)) return;
    if (!weight.scope().weights.position.find(stem, part)) weight.require(stem, part);
  };
  need("_zero_point",
       [](const Json* s) { return stated_flag((*s)["symmetric"], "symmetric") == false; });
  // The library reads "dynamic" and true as old spellings of "group".
  need("_g_idx", [](const Json* s) {
    const Json& order = (*s)["actorder"];
    return is_one_of(lowercase(order.string()), {"group", "dynamic"}) || order.boolean() == true;
  });
}

void add_column_groups(Weight& weight, std::string_view stem) {
  const StoredTensor* table = weight.take(stem, "_g_idx");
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
void amend_fp8(Weight& weight, std::string_view /*module*/) {
  if (weight.recipe.coding.bits != 8) return;
  const std::string_view stem = weight.codes().name;
  require_stated_parts(weight, stem, schemes_for(weight.about(), true, 8));
  if (const StoredTensor* zeros = weight.take(stem, "_zero_point")) {
    const Parameter scales = *weight.recipe.find(Role::scale);
    weight.expect(
        *zeros, [](DType t) { return is_fp8(t) || is_dense_float(t) || is_integer(t); },
        scales.tensor->shape);
    if (scales.layout != Layout::rows || weight.recipe.row_phase != 0)
      weight.refuse(Code::unsupported, "zero points are not supported with this layout of scales");
    weight.recipe.parameters.push_back(
        {Role::zero_point, zeros, scales.matrices, scales.rows, scales.columns});
  }
  add_column_groups(weight, stem);
}

/// Whether words hold only whole fields, as they did before 0.18. Nothing if no version is stated.
std::optional<bool> has_old_packing(const Description& about) {
  const std::string version = about.word("version");
  const auto numbers = split(version, '.');
  const auto minor = numbers.size() > 1 ? parse_count(numbers[1]) : std::nullopt;
  return minor ? std::optional(numbers[0] == "0" && *minor < 18) : std::nullopt;
}

Coding coding_of(u64 bits, Packing packing) {
  return {Element::integer, packing, static_cast<u32>(bits), 1 << (bits - 1)};
}

/// Whether the first words leave as many top bits unused as `coding` does. Of real codes that fill
/// their words, hundreds in a row never do.
bool has_spare_bits(const StoredTensor& codes, const Coding& coding) {
  const std::string start =
      codes.file->read_text(codes.offset, std::min<u64>(codes.bytes, 4 * KiB));
  for (size_t i = 0; i < start.size(); i += 4) {
    if (u64{load_unaligned<u32>(&start[i])} >> (32 / coding.bits * coding.bits) != 0) return false;
  }
  return true;
}

/// Every width and packing that gives `columns` codes the words that they have.
std::vector<Coding> fitting_codings(const Weight& weight, u64 columns) {
  std::set<u64> widths = integer_widths(weight.about());
  if (all_schemes(weight.about()).empty()) widths = {1, 2, 3, 4, 5, 6, 7, 8};
  const u64 words = weight.codes().shape.back();
  std::vector<Coding> codings;
  for (const u64 bits : widths) {
    if (bits > 8) continue;
    if (ceil_div(columns * bits, 32) == words) codings.push_back(coding_of(bits, Packing::stream));
    const bool differs = 32 % bits != 0 && columns > 32 / bits;
    if (differs && ceil_div(columns, 32 / bits) == words)
      codings.push_back(coding_of(bits, Packing::whole_words));
  }
  return codings;
}

/// Chooses among the codings that fit the shape: old 7-bit codes take as many words as 8-bit ones.
Coding packed_coding(const Weight& weight, std::string_view module, u64 columns) {
  std::vector<Coding> codings = fitting_codings(weight, columns);
  if (codings.empty()) {
    weight.refuse(Code::bad_layout, "no width in the config packs {} columns into {} words",
                  columns, weight.codes().shape.back());
  }
  const std::vector<Coding> all = codings;
  const auto narrow_to = [&](const auto& keep) {
    if (codings.size() > 1 && std::ranges::any_of(codings, keep))
      std::erase_if(codings, std::not_fn(keep));
  };
  if (const auto old = has_old_packing(weight.about())) {
    narrow_to([&](const Coding& coding) {
      const bool same_either_way = 32 % coding.bits == 0 || columns <= 32 / coding.bits;
      return same_either_way || (coding.packing == Packing::whole_words) == *old;
    });
  }
  if (codings.size() == 1) return codings.front();

  const std::set<u64> targeted = weight.about().derived<GroupTargets>().widths_of(module);
  narrow_to([&](const Coding& coding) { return targeted.contains(coding.bits); });
  // Targets name modules as they were in memory, which may differ from the stored names. So the
  // spare bits in the words must confirm the choice.
  const auto is_borne_out = [&](const Coding& other) {
    const Coding& chosen = codings.front();
    if (other.packing != Packing::whole_words) return true;
    const bool is_chosen = other.bits == chosen.bits && other.packing == chosen.packing;
    return is_chosen ? has_spare_bits(weight.codes(), other)
                     : chosen.packing == other.packing || !has_spare_bits(weight.codes(), other);
  };
  if (codings.size() == 1 && std::ranges::all_of(all, is_borne_out)) return codings.front();
  if (all.front().bits == all.back().bits)
    weight.refuse(Code::ambiguous_layout,
                  "both {}-bit packings fit its shape, and the config has no version",
                  all.front().bits);
  weight.refuse(Code::ambiguous_layout,
                "{} and {} bits both fit its shape, and no config's targets settle which it has",
                all.front().bits, all.back().bits);
}

/// [N, K] as a shape tensor states it. For stacked experts it may have the leading axes too, or a
/// row for each expert; and for a fused gate and up projection, that row has both their shapes.
Shape stated_shape(const Weight& weight, const StoredTensor& stated) {
  const StoredTensor& codes = weight.codes();
  const Shape& packed = codes.shape;
  const bool by_expert = packed.size() == 3 && (stated.shape == Shape{packed[0], 2} ||
                                                stated.shape == Shape{packed[0], 4});
  const size_t rank = by_expert || stated.elements() == 2 ? 2 : packed.size();
  weight.expect(stated, is_integer, by_expert ? stated.shape : Shape{rank});
  const std::vector<i64> numbers = read_integers(stated);
  Shape shape = packed;
  std::copy_n(numbers.begin(), rank, std::span(shape).last(rank).begin());

  bool fits = true;
  if (by_expert) {
    const auto row = static_cast<std::ptrdiff_t>(stated.shape[1]);
    fits = std::equal(numbers.begin() + row, numbers.end(), numbers.begin()) &&
           (row == 2 || numbers[1] == numbers[3]);
    if (row == 4) shape[1] += static_cast<u64>(numbers[2]);
  }
  if (!fits || !std::equal(shape.begin(), shape.end() - 1, packed.begin()) ||
      shape.back() / 32 > packed.back()) {
    weight.refuse(Code::bad_layout, "{} says {}, which does not fit codes of {}",
                  quote(stated.name), shape_text(shape), codes.type_text());
  }
  return shape;
}

/// The dense shape of stacked experts that have no shape tensor. Their rows must fill their words.
Shape implied_shape(const Weight& weight, std::string_view module) {
  std::set<u64> widths = integer_widths(weight.about());
  if (widths.size() > 1) widths = weight.about().derived<GroupTargets>().widths_of(module);
  if (widths.size() != 1 || *widths.begin() > 8 || 32 % *widths.begin() != 0)
    weight.refuse(Code::ambiguous_layout,
                  "it has no shape tensor, and no config gives it one width that fills its words");
  return weight.unpacked_shape(32 / *widths.begin());
}

void set_packed_rows(Weight& weight, const PartNames& names) {
  const StoredTensor* stated =
      names.module ? &weight.require(names.stem, "_shape") : weight.take(names.stem, "_shape");
  if (weight.codes().rank() < 2 || weight.codes().bytes == 0)
    weight.refuse(Code::bad_layout, "packed codes cannot be {}", weight.codes().type_text());
  const std::string_view module = names.module.value_or(names.stem);
  const Shape shape = stated ? stated_shape(weight, *stated) : implied_shape(weight, module);
  weight.set_rows(packed_coding(weight, module, shape.back()), shape);
}

BlockSize find_block(const Weight& weight, const StoredTensor& scales) {
  const auto fits = [&](BlockSize block) {
    return block.rows > 0 && block.columns > 0 && scales.shape == block_grid(weight.shape, block);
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
    const bool stated = !all_schemes(weight.about()).empty();
    weight.refuse(blocks.empty() ? Code::scale_shape : Code::ambiguous_layout,
                  "{} group size in the config explains its scale {} for a weight of {}{}",
                  blocks.empty() ? "no" : "more than one", shape_text(scales.shape),
                  shape_text(weight.shape),
                  stated ? ""
                         : "; pass the model's --config, or --block-size 1xN if you know the size "
                           "of the groups");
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
  const PartNames names = part_names(codes);
  if (packed ? !names.packed : names.packed || !names.module || !is_its_method(weight.about()))
    return;

  begin_named(weight, names);
  const StoredTensor* zeros = weight.take(names.stem, "_zero_point");
  const StoredTensor& scales = weight.require(names.stem, "_scale");
  weight.expect_type(scales, is_dense_float);
  if (packed) {
    set_packed_rows(weight, names);
  } else {
    weight.set_rows({Element::signed_byte, Packing::stream, 8}, codes.shape);
  }

  Recipe& recipe = weight.recipe;
  // I8 holds codes of any width.
  require_stated_parts(weight, names.stem,
                       schemes_for(weight.about(), false, packed ? recipe.coding.bits : 0));
  const BlockSize block = find_block(weight, scales);
  weight.set_scales(scales, block);
  if (zeros) add_zero_points(weight, *zeros, scales);
  recipe.format = fmt::format("compressed-tensors int{}{}, {}{}", recipe.coding.bits,
                              recipe.coding.packing == Packing::whole_words ? " (old packing)" : "",
                              block_text(block, recipe), zeros ? ", zero points" : "");
  add_column_groups(weight, names.stem);
}

/// Maps a part of stacked experts, such as X_scale, to their dense name X.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  if (!is_its_method(scope.about) || !contains(tensor.name, "experts.")) return std::nullopt;
  for (const std::string_view ending : {"_global_scale", "_scale", "_zero_point", "_shape"}) {
    if (auto stack = strip_suffix(tensor.name, ending); stack && is_expert_stack(*stack))
      return stack;
  }
  return std::nullopt;
}

/// llm-compressor saves an empty list of stand-ins for pruned experts beside those that it stacks.
bool is_run_time_extra(const Scope& /*scope*/, const StoredTensor& tensor) {
  return tensor.bytes == 0 && tensor.name.ends_with(".experts.novices");
}

u64 bytes_inspected(const Description& /*about*/, const StoredTensor& tensor) {
  if (tensor.name.ends_with("_shape") && is_integer(tensor.dtype)) return 16 * KiB;
  return tensor.name.ends_with("_g_idx") ? first_piece_bytes : 0;
}

bool stores_integers_in_bytes(const Json& group) {
  return !is_of_floats(group["weights"]) && group["format"].string() != "pack-quantized";
}

struct ByteGroups : GroupTargets {
  explicit ByteGroups(const Description& about) : GroupTargets(about, stores_integers_in_bytes) {}
};

/// A signed byte holds integers of any width, and only the config says which.
u32 stated_width(const Recipe& recipe, const Description& about) {
  const std::string& name = recipe.codes().name;
  const auto& groups = about.derived<ByteGroups>();
  std::set<u64> widths = groups.widths_of(without_leaf(name));
  if (widths.empty()) widths = groups.all_widths();
  if (widths.empty()) return 8;
  if (widths.size() == 1 && *widths.begin() <= 8) return static_cast<u32>(*widths.begin());
  fail(Code::ambiguous_layout, {recipe.codes().file->path(), name},
       "{} is stored in bytes, and the config's groups do not give it one num_bits of 8 or less",
       quote(name));
}

encode::Alphabet alphabet(const Description& about, const Recipe& recipe) {
  const bool in_bytes = recipe.coding.element == Element::signed_byte;
  return encode::integer_alphabet(recipe.coding,
                                  in_bytes ? stated_width(recipe, about) : recipe.coding.bits);
}

}  // namespace

Family family() {
  return {
      .name = "compressed-tensors",
      .summary = "integers of 1 to 8 bits, FP8, MXFP8, MXFP4 and NVFP4",
      .methods = {"compressed-tensors", "sparseml"},
      .method_keys = {"config_groups", "sparsity_config"},
      .keys =
          {
              .read = {"targets", "weights", "num_bits", "type", "symmetric", "strategy",
                       "block_structure", "actorder"},
              .tables = {"config_groups"},
              // `refusal` checks sparsity_config and transform_config itself.
              .harmless = {"quantization_status", "global_compression_ratio", "observer*",
                           "zp_dtype", "*put_activations", "use_optimized_inference",
                           "run_compressed", "sparsity_config", "transform_config"},
              .refused = {"sub_block_structure", "moe_sparsity_config"},
              .values = {{{"format", "checkpoint_format"}, formats},
                         {{"type"}, {"int", "float"}},
                         {{"strategy"}, {"tensor", "channel", "group", "block", "tensor_group"}},
                         {{"actorder"}, {"true", "weight", "static", "group", "dynamic"}}},
          },
      .codes = {"weight_packed"},
      .code_suffixes = {"_packed"},
      .parts = {"weight_zero_point", "weight_g_idx"},
      .run_time_extras = {"weight_shape"},
      .describe = describe,
      .refusal = refusal,
      .bytes_inspected = bytes_inspected,
      .recognize = recognize_integers,
      .amend = amend_fp8,
      .owner_of = owner_of,
      .is_run_time_extra = is_run_time_extra,
      .alphabet = alphabet,
  };
}

}  // namespace unquant::compressed_tensors
