// For a weight P.weight of [N, K], whose dense type is T:
//
//   fp8          P.weight E4M3, P.weight_scale_inv F32 [N/128, K/128]       DeepSeek's
//   fp8-row      P.weight E4M3, P.weight_scale T [N, 1]                     compressed-tensors'
//   int8, int4   P.weight_packed I32, P.weight_scale T [N, K/G], P.weight_shape
//   mxfp8        P.weight E4M3, P.weight_scale U8 [N, K/32]
//   mxfp4        P.weight_packed U8 [N, K/2], P.weight_scale U8 [N, K/32]
//   nvfp4        P.weight_packed, P.weight_scale E4M3 [N, K/16], P.weight_global_scale F32 [1]
//   fp8-comfy    P.weight E4M3, P.weight_scale F32 [], P.comfy_quant        ComfyUI's
//
// gpt-oss has mxfp4 in a form of its own:
//
//   P_blocks U8 [E, N, K/32, 16], P_scales U8 [E, N, K/32]
#include "formats/named_schemes.h"

#include "base/json_writer.h"

namespace unquant {
namespace {

using LaidOut = std::pair<Recipe, Scheme>;
using Parts = std::deque<Constant>;

constexpr Coding fp8_coding = coding_of(DType::F8_E4M3);
constexpr Coding fp4_coding{Element::e2m1, Packing::stream, 4};

class WeightLayout {
 public:
  WeightLayout(const NewWeight& weight, Parts& parts, std::string format, Coding coding)
      : weight_(weight), parts_(parts) {
    recipe.format = std::move(format);
    recipe.coding = coding;
    recipe.matrices = weight.stacked.value_or(1);
    recipe.rows = weight.rows;
    recipe.columns = weight.columns;
    recipe.pitch = packed_bytes(coding, weight.columns);
    recipe.matrix_pitch = recipe.pitch * weight.rows;
  }

  const StoredTensor& add(std::string_view ending, DType dtype, Shape shape, std::string pattern) {
    const std::string name = weight_.module + std::string(ending);
    recipe.parts.push_back(
        &parts_.emplace_back(name, dtype, std::move(shape), std::move(pattern)).tensor());
    return *recipe.parts.back();
  }

  void add_codes(std::string_view ending, DType dtype) {
    add(ending, dtype, {recipe.rows, recipe.pitch / dtype_width(dtype)}, std::string(1, '\0'));
  }

  /// Scales of `DType::F8_E8M0` are labelled U8, as loaders want them.
  void add_scales(std::string_view ending, DType dtype, u64 rows, u64 columns,
                  std::optional<Shape> shape = {}) {
    recipe.block_rows = rows;
    recipe.block_columns = columns;
    if (!shape) shape = {ceil_div(recipe.rows, rows), ceil_div(recipe.columns, columns)};
    const DType label = dtype == DType::F8_E8M0 ? DType::U8 : dtype;
    recipe.add_grid(Role::scale, add(ending, label, std::move(*shape), blank_in(dtype))).dtype =
        dtype;
  }

  Recipe recipe;

 private:
  static std::string blank_in(DType dtype) {
    if (dtype == DType::F8_E4M3) return "\x01";
    if (dtype == DType::F8_E8M0) return bytes_of_number<u8>(bits_of(encode::blank_scale) >> 23);
    return with_output_type(
        dtype, []<class Type>(Type) { return bytes_of_number(Type::round(encode::blank_scale)); });
  }

  const NewWeight& weight_;
  Parts& parts_;
};

Scheme fp8_scheme(const NewWeight& weight) {
  return {encode::float_alphabet(Element::e4m3),
          weight.has_power_scales ? Fit::power_covering : Fit::ratio};
}

LaidOut fp8_by_block(const NewWeight& weight, const SchemeSettings& /*settings*/, Parts& parts) {
  WeightLayout layout(weight, parts, "fp8 e4m3, block 128x128", fp8_coding);
  layout.add_codes(".weight", DType::F8_E4M3);
  layout.add_scales(".weight_scale_inv", DType::F32, 128, 128);
  return {layout.recipe, fp8_scheme(weight)};
}

LaidOut fp8_by_row(const NewWeight& weight, const SchemeSettings& /*settings*/, Parts& parts) {
  WeightLayout layout(weight, parts, "fp8 e4m3, per row", fp8_coding);
  layout.add_codes(".weight", DType::F8_E4M3);
  layout.add_scales(".weight_scale", weight.dtype, 1, whole_axis);
  return {layout.recipe, fp8_scheme(weight)};
}

LaidOut fp8_for_comfy(const NewWeight& weight, const SchemeSettings& /*settings*/, Parts& parts) {
  const std::string label = R"({"format": "float8_e4m3fn"})";
  WeightLayout layout(weight, parts, "fp8 e4m3, per tensor", fp8_coding);
  layout.add_codes(".weight", DType::F8_E4M3);
  layout.add_scales(".weight_scale", DType::F32, whole_axis, whole_axis, Shape());
  layout.add(".comfy_quant", DType::U8, {label.size()}, label);
  return {layout.recipe, {encode::float_alphabet(Element::e4m3), Fit::ratio}};
}

template <u32 bits>
LaidOut packed_integers(const NewWeight& weight, const SchemeSettings& settings, Parts& parts) {
  const Coding coding{Element::integer, Packing::stream, bits, 1 << (bits - 1)};
  WeightLayout layout(weight, parts,
                      fmt::format("compressed-tensors int{}, group {}", bits, settings.group),
                      coding);
  layout.add_codes(".weight_packed", DType::I32);
  layout.add_scales(".weight_scale", weight.dtype, 1, settings.group);
  layout.add(".weight_shape", DType::I64, {2},
             bytes_of_number(weight.rows) + bytes_of_number(weight.columns));
  return {layout.recipe,
          {encode::integer_alphabet(coding, bits), Fit::ratio, 0, settings.searches && bits == 4}};
}

LaidOut mx_fp8(const NewWeight& weight, const SchemeSettings& /*settings*/, Parts& parts) {
  WeightLayout layout(weight, parts, "mxfp8", fp8_coding);
  layout.add_codes(".weight", DType::F8_E4M3);
  layout.add_scales(".weight_scale", DType::F8_E8M0, 1, 32);
  return {layout.recipe, {encode::float_alphabet(Element::e4m3), Fit::power_above, 448}};
}

LaidOut mx_fp4(const NewWeight& weight, const SchemeSettings& /*settings*/, Parts& parts) {
  const encode::Alphabet alphabet = encode::float_alphabet(Element::e2m1);
  WeightLayout layout(weight, parts, "mxfp4", fp4_coding);
  if (weight.stacked) {
    const Shape grid{*weight.stacked, weight.rows, weight.columns / 32};
    layout.add("_blocks", DType::U8, with_last_axes(grid, 0, {16}), std::string(1, '\0'));
    layout.add_scales("_scales", DType::F8_E8M0, 1, 32, grid);
    return {layout.recipe, {alphabet, Fit::power_covering}};
  }
  layout.add_codes(".weight_packed", DType::U8);
  layout.add_scales(".weight_scale", DType::F8_E8M0, 1, 32);
  return {layout.recipe, {alphabet, Fit::power_above, 7}};
}

LaidOut nv_fp4(const NewWeight& weight, const SchemeSettings& settings, Parts& parts) {
  WeightLayout layout(weight, parts, "nvfp4, compressed-tensors", fp4_coding);
  layout.add_codes(".weight_packed", DType::U8);
  layout.add_scales(".weight_scale", DType::F8_E4M3, 1, 16);
  layout.recipe.add_vector(Role::scale_divisor, layout.add(".weight_global_scale", DType::F32, {1},
                                                           bytes_of_number(1.0F)));
  return {layout.recipe,
          {encode::float_alphabet(Element::e2m1), Fit::two_level, 0, settings.searches}};
}

std::string config_of(const auto& write_members) {
  JsonWriter json(JsonWriter::Style::indented);
  json.object([&] { write_members(json); });
  return json.take();
}

std::string block_fp8_config(const SchemeSettings& settings) {
  return config_of([&](JsonWriter& json) {
    json.field("quant_method", "fp8");
    json.field("fmt", "e4m3");
    json.field("activation_scheme", "dynamic");
    json.field("weight_block_size", Shape{128, 128});
    json.field("modules_to_not_convert", settings.dense_modules);
  });
}

struct TensorsArguments {
  std::string_view format;
  u64 bits;
  std::string_view type;
  std::string_view strategy;
  u64 group = 0;
  std::string_view scale_dtype{};
  std::string_view input_strategy{};  ///< Empty if the activations stay dense.
};

std::string tensors_config(const SchemeSettings& settings, const TensorsArguments& arguments) {
  std::vector<std::string> ignored = settings.dense_modules;
  for (const std::string& pattern : settings.dense_patterns) ignored.push_back("re:" + pattern);
  return config_of([&](JsonWriter& json) {
    const auto write_rounding = [&](std::string_view key, std::string_view strategy, bool dynamic) {
      json.key(key).object([&] {
        json.field("num_bits", arguments.bits);
        json.field("type", arguments.type);
        json.field("symmetric", true);
        json.field("dynamic", dynamic);
        json.field("strategy", strategy);
        if (arguments.group > 0) json.field("group_size", arguments.group);
        if (!arguments.scale_dtype.empty()) json.field("scale_dtype", arguments.scale_dtype);
      });
    };
    json.field("quant_method", "compressed-tensors");
    json.field("format", arguments.format);
    json.field("quantization_status", "compressed");
    json.key("config_groups").object([&] {
      json.key("group_0").object([&] {
        json.key("targets").array([&] { json.value("Linear"); });
        json.field("format", arguments.format);
        write_rounding("weights", arguments.strategy, false);
        if (!arguments.input_strategy.empty())
          write_rounding("input_activations", arguments.input_strategy, true);
      });
    });
    json.field("ignore", ignored);
  });
}

std::string row_fp8_config(const SchemeSettings& settings) {
  return tensors_config(settings, {"float-quantized", 8, "float", "channel", 0, {}, "token"});
}

template <u32 bits>
std::string integer_config(const SchemeSettings& settings) {
  return tensors_config(settings, {"pack-quantized", bits, "int", "group", settings.group});
}

std::string mx_fp8_config(const SchemeSettings& settings) {
  return tensors_config(settings,
                        {"mxfp8-quantized", 8, "float", "group", 32, "torch.uint8", "group"});
}

std::string mx_fp4_config(const SchemeSettings& settings) {
  if (!settings.has_stacks)
    return tensors_config(settings,
                          {"mxfp4-pack-quantized", 4, "float", "group", 32, "torch.uint8"});
  std::vector<std::string> modules{"model.layers.*.self_attn", "model.layers.*.mlp.router",
                                   "model.embed_tokens", "lm_head"};
  std::ranges::copy_if(settings.dense_modules, std::back_inserter(modules),
                       [](const std::string& module) { return module.ends_with(".experts"); });
  return config_of([&](JsonWriter& json) {
    json.field("quant_method", "mxfp4");
    json.field("modules_to_not_convert", modules);
  });
}

std::string nv_fp4_config(const SchemeSettings& settings) {
  return tensors_config(
      settings, {"nvfp4-pack-quantized", 4, "float", "tensor_group", 16, "torch.float8_e4m3fn"});
}

}  // namespace

std::span<const NamedScheme> named_schemes() {
  using enum NamedScheme::Target;
  constexpr std::string_view fails = "fails to load them";
  static constexpr NamedScheme table[]{
      {"fp8", language_model, 128, false, false, false, {}, fp8_by_block, block_fp8_config, true},
      {"fp8-row", language_model, 64, false, false, false, fails, fp8_by_row, row_fp8_config},
      {"int8", language_model, 64, true, false, false, {}, packed_integers<8>, integer_config<8>},
      {"int4", language_model, 64, true, false, false, {}, packed_integers<4>, integer_config<4>},
      {"mxfp4", language_model, 64, true, true, true, {}, mx_fp4, mx_fp4_config},
      {"mxfp8", language_model, 64, false, true, false, fails, mx_fp8, mx_fp8_config},
      {"nvfp4", language_model, 64, true, true, false,
       "silently drops their global scales, and so gives wrong results", nv_fp4, nv_fp4_config},
      {"fp8-comfy", one_file, 64, false, false, false, {}, fp8_for_comfy, nullptr},
  };
  return table;
}

}  // namespace unquant
