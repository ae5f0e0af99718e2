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
// Defined by Comfy-Org/ComfyUI, comfy/ops.py; comfy-kitchen, backends/eager/quantization.py; and
// silveroxides/convert_to_quant, formats/.
#include "formats/config_keys.h"
#include "formats/descriptors.h"
#include "formats/weight.h"
#include "recipe/grids.h"

namespace unquant::comfyui {
namespace {

constexpr Nvfp4Layout nvfp4_layout{
    .producer = "ComfyUI", .high_nibble_first = true, .scales = Nvfp4Layout::ScaleOrder::swizzled};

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
  // Files are repacked with and without these in the tensors' names, and the metadata left as is.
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

std::string_view format_of(const Json& label) { return label["format"].otherwise(label).string(); }

const Json& key_of(const Json& label, std::string_view key) {
  return label[key].otherwise(label["params"][key]);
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

  // Another exporter writes these labels too, beside this key, and does not keep to the layout.
  const bool exported = scope.about.metadata.contains("quantization_config");
  const std::string_view assumed = scope.options.assumed("nvfp4");
  if (assumed.empty() ? format == "nvfp4" && !exported : assumed == "comfy")
    spec.nvfp4 = nvfp4_layout;
}

void refuse_other_formats(Weight& weight) {
  const auto module = weight.about().labels_layers ? weight.module(".weight") : std::nullopt;
  if (!module) return;
  const Json label = find_label(weight.about(), *module);
  for (const Json* keys : {&label, &label["params"]}) {
    for (const auto& [key, value] : keys->members()) {
      if (!value.is_set() || (key != "convrot" && !implies_layout(key))) continue;
      weight.begin(weight.codes().name);
      weight.refuse(
          Code::unsupported,
          "its label has {}, so its rows are rotated or reordered, which is not supported",
          quote(key));
    }
  }
  const std::string_view format = format_of(label);
  if (is_one_of(format, {"", "float8_e4m3fn", "float8_e5m2", "nvfp4"}) || is_e4m3_with_grid(format))
    return;
  weight.begin(weight.codes().name);
  weight.refuse(Code::unsupported, "ComfyUI's format {} is not supported", quote(format));
}

/// The grids and the pitches stay those of the padded matrix.
void trim_padding(Weight& weight, std::string_view module) {
  const Json label = find_label(weight.about(), module);
  const Json& stated = key_of(label, "orig_shape");
  if (!stated.is_set()) return;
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
  if (!named || part.elements() != 1 || !is_dense_float(part.dtype)) return false;
  return all_pieces(part, [&](std::span<const u8> bytes) {
    float value = 0;
    widen(part.dtype, bytes.data(), {&value, 1});
    return value == 1;
  });
}

u64 bytes_inspected(const Description& /*about*/, const StoredTensor& tensor) {
  const bool may_be_placeholder = tensor.name.ends_with(".scale_weight") && tensor.elements() == 1;
  return may_be_placeholder || tensor.name.ends_with(".comfy_quant") ? 4 * KiB : 0;
}

}  // namespace

Family family() {
  return {
      .name = "ComfyUI",
      .summary = "FP8 by tensor, row or block; MXFP8 and NVFP4",
      .metadata_keys = {{"_quantization_metadata"}},
      .parts = {"scale_weight"},
      .run_time_extras = {"comfy_quant"},
      .assumptions = {"nvfp4=comfy"},
      .describe = describe,
      .bytes_inspected = bytes_inspected,
      .describe_layer = describe_layer,
      .recognize = refuse_other_formats,
      .amend = trim_padding,
      .is_run_time_extra = [](const Scope&,
                              const StoredTensor& tensor) { return is_marker(tensor.name); },
      .is_placeholder = is_placeholder,
  };
}

}  // namespace unquant::comfyui
