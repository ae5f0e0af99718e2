// ComfyUI's single files, which label each quantized layer with its format.
//
//   __metadata__._quantization_metadata   JSON: {"layers": {P: {"format": ...}}}
//   P.comfy_quant                         U8: one layer's JSON, if the header has none for it
//   scaled_fp8                            an older marker, which goes with P.scale_weight
//
// The formats are FP8, MXFP8 and NVFP4 as others store them, except that block scales are swizzled
// and NVFP4 has its high nibble first. convert_to_quant adds FP8 by row and by square block, pads
// MX and NVFP4 weights, and records their true `orig_shape`. Its older files keep keys under
// `params`.
//
// Integers have a P.weight_scale s, and W = q * s:
//
//   int8_tensorwise   I8 [N, K]     s is one value, or one for each row; rotated if `convrot`
//   int8_blockwise    I8 [N, K]     s is a grid of square blocks
//   convrot_w4a4      I8 [N, K/2]   signed nibbles, low first; s is one for each row; rotated
//
// ConvRot multiplied each group of G columns by a Hadamard matrix H over the root of G, to spread
// outliers. That is its own inverse, so W = (q H) * (s / sqrt(G)).
//
// Defined by Comfy-Org/ComfyUI, comfy/ops.py; comfy-kitchen, backends/eager/; and
// silveroxides/convert_to_quant, formats/.
#include <bit>

#include "formats/config_keys.h"
#include "formats/descriptors.h"
#include "formats/weight.h"

namespace unquant::comfyui {
namespace {

constexpr Nvfp4Layout nvfp4_layout{
    .producer = "ComfyUI", .high_nibble_first = true, .scales = Nvfp4Layout::ScaleOrder::swizzled};

constexpr u64 usual_block = 128;
constexpr u64 usual_rotated_group = 256;

bool is_marker(std::string_view name) {
  return ends_with_any(name, {"scaled_fp8", ".comfy_quant"});
}

void describe(Description& about, Findings& findings) {
  if (const auto text = about.metadata_value("_quantization_metadata"); !text.empty()) {
    about.labels_layers = true;
    const std::string& file = about.weights.shards.front().file->path();
    try {
      about.layer_labels = Json::parse(std::string(text), file)["layers"];
    } catch (const Error& error) {
      findings.add(Code::bad_layout, {file}, "_quantization_metadata holds {}", error.what());
    }
  }
  for (const StoredTensor* tensor :
       std::span(about.weights.tensors).first(about.weights.model_count))
    about.labels_layers |= is_marker(tensor->name);
}

/// What the header, or else a marker, says of `module`; null if neither does.
Json find_label(const Description& about, std::string_view module) {
  if (!about.labels_layers) return {};
  // Repacking adds or strips these prefixes in the tensors' names, but leaves the metadata as is.
  const Json& labels = about.layer_labels;
  const Json* label = &labels[module];
  for (const std::string_view outer :
       {"model.diffusion_model.", "diffusion_model.", "transformer.", "net."}) {
    if (!label->is_null() || labels.is_null()) break;
    label = module.starts_with(outer) ? &labels[module.substr(outer.size())]
                                      : &labels[fmt::format("{}{}", outer, module)];
  }
  if (!label->is_null()) return *label;
  const StoredTensor* marker = about.weights.find(fmt::format("{}.comfy_quant", module));
  return marker ? read_json(*marker) : Json();
}

const Json& key_of(const Json& label, std::string_view key) {
  return label[key].otherwise(label["params"][key]);
}

std::string_view format_of(const Json& label) {
  return key_of(label, "format").otherwise(label).string();
}

bool is_e4m3_with_grid(std::string_view format) {
  return is_one_of(format, {"mxfp8", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise"});
}

void describe_layer(const Scope& scope, std::string_view module, LayerSpec& spec) {
  const Json label = find_label(scope.about, module);
  const std::string_view format = format_of(label);
  spec.labelled = !format.empty();
  spec.needs_scale = is_e4m3_with_grid(format);
  if (format == "float8_e4m3fn" || spec.needs_scale) spec.fp8_element = DType::F8_E4M3;
  if (format == "float8_e5m2") spec.fp8_element = DType::F8_E5M2;
  spec.swizzled_mx_scales = format == "mxfp8";

  if (format == "float8_e4m3fn_blockwise") {
    if (const auto side = stated_count(key_of(label, "group_size"), "group_size"))
      spec.block = {*side, *side};
  }

  // ModelOpt's exporter, which this key marks, writes the same labels for another layout.
  const bool exported = scope.about.metadata.contains("quantization_config");
  const std::string_view assumed = scope.options.assumed("nvfp4");
  if (assumed.empty() ? format == "nvfp4" && !exported : assumed == "comfy")
    spec.nvfp4 = nvfp4_layout;
}

/// A size that is stated but not understood, 0 included, must not become the usual one.
u64 stated_size(const Weight& weight, const Json& label, std::string_view key, u64 usual) {
  const Json& stated = key_of(label, key);
  if (!stated.is_null() && !stated.count())
    weight.refuse(Code::unsupported, "its {} is {}, which is no size", key, stated.text());
  return stated.count().value_or(usual);
}

/// Begins a weight of integers and takes its scale, under its present name or its older one.
const StoredTensor& begin_integers(Weight& weight, std::string_view module) {
  weight.begin(weight.codes().name);
  const bool older = weight.peek(module, ".scale_weight") && !weight.peek(module, ".weight_scale");
  const StoredTensor& scale = weight.require(module, older ? ".scale_weight" : ".weight_scale");
  weight.expect_type(scale, is_dense_float);
  return scale;
}

void set_integer_codes(Weight& weight, u32 bits) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::I8 && (bits == 8 || codes.dtype != DType::U8))
    weight.refuse(Code::bad_layout, "it is labelled as integers, but is stored as {}",
                  codes.type_text());
  weight.set_rows(
      {bits == 8 ? Element::signed_byte : Element::signed_nibble, Packing::stream, bits},
      bits == 8 ? codes.shape : weight.unpacked_shape(2));
  weight.recipe.format = fmt::format("ComfyUI int{}", bits);
}

bool try_row_scales(Weight& weight, const StoredTensor& scale) {
  const Shape& shape = weight.shape;
  const bool single = scale.elements() == 1;
  const bool by_row = shape.size() >= 2 && (scale.shape == with_last_axes(shape, 1, {}) ||
                                            scale.shape == with_last_axes(shape, 1, {1}));
  if (!single && !by_row) return false;
  weight.set_scales(scale, {single ? whole_axis : 1, whole_axis});
  weight.recipe.format += single ? ", per tensor" : ", per row";
  return true;
}

void set_block_scales(Weight& weight, const StoredTensor& scale, u64 side) {
  const BlockSize block = weight.options().block_size.value_or(BlockSize{side, side});
  const Recipe& recipe = weight.recipe;
  Shape grid{ceil_div(recipe.rows, block.rows), ceil_div(recipe.columns, block.columns)};
  if (weight.shape.size() > 2) grid = with_last_axes(weight.shape, 2, {grid[0], grid[1]});
  if (scale.shape != grid) {
    weight.refuse(Code::scale_shape,
                  "its scale {} has shape {}, but blocks of {}x{} in a weight of {} need {}",
                  quote(scale.name), shape_text(scale.shape), block.rows, block.columns,
                  shape_text(weight.shape), shape_text(grid));
  }
  weight.set_scales(scale, block);
  weight.recipe.format += fmt::format(", block {}x{}", block.rows, block.columns);
}

void undo_rotation(Weight& weight, const Json& label) {
  const u64 group = stated_size(weight, label, "convrot_groupsize", usual_rotated_group);
  Recipe& recipe = weight.recipe;
  if (!std::has_single_bit(group) || std::countr_zero(group) % 2 != 0 ||
      group > largest_rotated_group) {
    weight.refuse(Code::unsupported,
                  "its convrot_groupsize is {}, and only powers of 4 up to {} are supported", group,
                  largest_rotated_group);
  }
  if (recipe.columns % group != 0)
    weight.refuse(Code::bad_layout, "its {} columns are no whole number of ConvRot groups of {}",
                  recipe.columns, group);
  if (recipe.has(Role::zero_point) || recipe.has(Role::column_groups))
    weight.refuse(Code::unsupported, "ConvRot with zero points or a g_idx is not supported");
  if (group == 1) return;
  recipe.coding.packing = Packing::rotated;
  recipe.coding.block_values = static_cast<u32>(group);
  recipe.format += fmt::format(", ConvRot {}", group);
}

void recognize_integers(Weight& weight, std::string_view module, const Json& label,
                        std::string_view format) {
  const StoredTensor& scale = begin_integers(weight, module);
  const bool nibbles = format == "convrot_w4a4";
  set_integer_codes(weight, nibbles ? 4 : 8);
  if (format == "int8_blockwise") {
    set_block_scales(weight, scale, stated_size(weight, label, "group_size", usual_block));
  } else if (!try_row_scales(weight, scale)) {
    weight.refuse(Code::scale_shape,
                  "its scale {} has shape {}: not one value, nor one for each row of {}",
                  quote(scale.name), shape_text(scale.shape), shape_text(weight.shape));
  }
  weight.amend(module);
  if (nibbles || stated_flag(key_of(label, "convrot"), "convrot") == true)
    undo_rotation(weight, label);
}

/// Handles I8 with a float scale and no label. It needs --assume, since rotated rows look the same.
void recognize_unlabelled(Weight& weight, std::string_view module) {
  const Description& about = weight.about();
  if (weight.codes().dtype != DType::I8 || weight.codes().rank() < 2 || about.declared ||
      about.says_mxfp4)
    return;
  const auto is_scale = [](const StoredTensor* part) {
    return part && is_dense_float(part->dtype);
  };
  if (!is_scale(weight.peek(module, ".weight_scale")) &&
      !is_scale(weight.peek(module, ".scale_weight")))
    return;
  const StoredTensor& scale = begin_integers(weight, module);
  if (weight.options().assumed("int8").empty()) {
    weight.refuse(Code::ambiguous_layout,
                  "it is I8 with a scale, and nothing says whether its rows are rotated (ConvRot); "
                  "pass the model's --config, or {} if you know that they are not",
                  assumption_flags("int8"));
  }
  set_integer_codes(weight, 8);
  if (!try_row_scales(weight, scale)) set_block_scales(weight, scale, usual_block);
  weight.amend(module);
}

void refuse_layout_keys(Weight& weight, const Json& label, bool may_be_rotated) {
  for (const Json* keys : {&label, &label["params"]}) {
    for (const auto& [key, value] : keys->members()) {
      if (!value.is_set() || (key == "convrot" ? may_be_rotated : !implies_layout(key))) continue;
      weight.begin(weight.codes().name);
      weight.refuse(Code::unsupported,
                    "its label has {}, so its rows are rotated or reordered, which is not "
                    "supported in its format; {}",
                    quote(key), other_release_advice);
    }
  }
}

/// Recognises ComfyUI's integer formats, and refuses any label that no float family decodes.
void recognize(Weight& weight) {
  const bool bytes = weight.codes().dtype == DType::I8;
  const auto module =
      bytes || weight.about().labels_layers ? weight.module(".weight") : std::nullopt;
  if (!module) return;
  const Json label = find_label(weight.about(), *module);
  std::string_view format = format_of(label);
  if (format.empty() && bytes &&
      !key_of(label, "convrot").otherwise(key_of(label, "per_row")).is_null())
    format = "int8_tensorwise";
  const bool may_be_rotated = is_one_of(format, {"int8_tensorwise", "convrot_w4a4"});
  const bool integers = may_be_rotated || format == "int8_blockwise";
  if (integers || is_one_of(format, {"", "float8_e4m3fn", "float8_e5m2", "nvfp4"}) ||
      is_e4m3_with_grid(format)) {
    refuse_layout_keys(weight, label, may_be_rotated);
    if (integers) recognize_integers(weight, *module, label, format);
    if (format.empty()) recognize_unlabelled(weight, *module);
    return;
  }
  weight.begin(weight.codes().name);
  weight.refuse(Code::unsupported, "ComfyUI's format {}{} is not supported; {}", quote(format),
                key_of(label, "convrot").is_set() ? " with 'convrot'" : "", other_release_advice);
}

/// A column of real weights seldom ends in this many zeros, so one read of these rows nearly always
/// shows that there is no padding.
constexpr u64 rows_inspected = 4;

bool is_zero_code(u8 code, u32 bits) { return (code & ((1U << (bits - 1)) - 1)) == 0; }

/// Whether a matrix of NVFP4 or MXFP8 codes ends in a row or a column of zeros, and has others.
bool ends_in_zeros(const StoredTensor& codes, u32 bits) {
  const u64 rows = codes.shape[0];
  const u64 pitch = codes.shape[1];
  const auto all_zeros = [&](std::span<const u8> bytes) {
    return std::ranges::all_of(bytes, [&](u8 byte) {
      return is_zero_code(byte, bits) && is_zero_code(static_cast<u8>(byte >> (8 - bits)), bits);
    });
  };

  std::vector<u8> bytes(std::min(rows, rows_inspected) * pitch);
  codes.file->read(codes.offset + codes.bytes - bytes.size(), bytes);
  if (!all_zeros(std::span(bytes).last(pitch))) {
    // The high nibble comes first, so a row's last code is in the low bits of its last byte.
    for (u64 end = pitch; end <= bytes.size(); end += pitch) {
      if (!is_zero_code(bytes[end - 1], bits)) return false;
    }
    for (u64 row = 0; row < rows; row += bytes.size()) {
      bytes.resize(std::min<u64>(rows - row, row == 0 ? 32 : 4 * KiB));
      codes.file->read({codes.offset + (row + 1) * pitch - 1, 1, pitch, bytes.size()},
                       bytes.data());
      if (!std::ranges::all_of(bytes, [&](u8 byte) { return is_zero_code(byte, bits); }))
        return false;
    }
  }
  return !all_pieces(codes, all_zeros);
}

/// convert_to_quant's --custom-type pads with zeros, and writes no `orig_shape`.
void report_unstated_padding(Weight& weight, const Json& label) {
  const StoredTensor& codes = weight.codes();
  if (!is_one_of(format_of(label), {"nvfp4", "mxfp8"}) || codes.rank() != 2 || codes.bytes == 0 ||
      weight.about().metadata.contains("quantization_config") ||
      !ends_in_zeros(codes, format_of(label) == "nvfp4" ? 4 : 8))
    return;
  weight.report(Code::unstated_layout,
                "it ends in a row or a column of zeros, as a padded weight does, and its label has "
                "no orig_shape to say how large it really is");
}

/// Cuts a padded weight to its `orig_shape`. Its grids and pitches stay those of the padded matrix.
void trim_padding(Weight& weight, std::string_view module) {
  if (!weight.about().labels_layers) return;  // Spares every other model the lookups below.
  const Json label = find_label(weight.about(), module);
  const Json& stated = key_of(label, "orig_shape");
  if (!stated.is_set()) return report_unstated_padding(weight, label);

  Shape& shape = weight.shape;
  Shape original;
  for (const Json& size : stated.items()) original.push_back(size.count().value_or(UINT64_MAX));
  if (original == shape) return;

  Recipe& recipe = weight.recipe;
  const size_t rank = shape.size();
  if (original.size() == 2 && rank > 2)
    original = with_last_axes(shape, 2, {original[0], original[1]});
  const bool fits = rank >= 2 && original.size() == rank && recipe.rows == shape[rank - 2] &&
                    recipe.columns == shape.back() &&
                    std::equal(shape.begin(), shape.end() - 2, original.begin()) &&
                    std::ranges::equal(original, shape, std::less_equal<>());
  if (!fits)
    weight.refuse(Code::bad_layout, "its orig_shape is {}, but it is stored as {}", stated.text(),
                  shape_text(shape));
  shape = original;
  recipe.rows = shape[rank - 2];
  recipe.columns = shape.back();
}

/// Converters give a scale of exactly 1 to the layers that they leave dense.
bool is_placeholder(const Scope& scope, const StoredTensor& part) {
  const std::string_view name = last_component(part.name);
  const bool named =
      name == "scale_weight" || (name == "weight_scale" && scope.about.labels_layers);
  return named && part.elements() == 1 && is_dense_float(part.dtype) && all_ones(part);
}

u64 last_bytes_inspected(const Description& about, const StoredTensor& tensor) {
  if (!about.labels_layers || tensor.rank() != 2 || !tensor.name.ends_with(".weight")) return 0;
  const StoredTensor* scales = about.weights.find(tensor.name + "_scale");
  return scales && dtype_bits(scales->dtype) == 8 ? rows_inspected * tensor.shape[1] : 0;
}

u64 bytes_inspected(const Description& /*about*/, const StoredTensor& tensor) {
  const bool may_be_placeholder = tensor.name.ends_with(".scale_weight") && tensor.elements() == 1;
  return may_be_placeholder || tensor.name.ends_with(".comfy_quant") ? 4 * KiB : 0;
}

}  // namespace

Family family() {
  return {
      .name = "ComfyUI",
      .summary = "FP8 and INT8 by tensor, row or block; ConvRot; MXFP8 and NVFP4",
      .metadata_keys = {{"_quantization_metadata"}},
      .parts = {"scale_weight"},
      .run_time_extras = {"comfy_quant"},
      .assumptions = {"nvfp4=comfy", "int8=plain"},
      .describe = describe,
      .bytes_inspected = bytes_inspected,
      .last_bytes_inspected = last_bytes_inspected,
      .describe_layer = describe_layer,
      .recognize = recognize,
      .amend = trim_padding,
      .is_run_time_extra = [](const Scope&,
                              const StoredTensor& tensor) { return is_marker(tensor.name); },
      .is_placeholder = is_placeholder,
  };
}

}  // namespace unquant::comfyui
