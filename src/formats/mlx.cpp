// MLX: a bit stream along each row of U32 words, in one of four modes.
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

struct Settings {
  std::string mode;
  u64 bits;
  u64 group;
};

/// A module's own entry replaces the top-level settings whole.
Settings settings_for(const Module& module, std::string_view prefix) {
  const Config& config = module.description().config;
  const Json& all = config.model["quantization"].otherwise(config.quantization());
  const Json& own = all[prefix].is_object() ? all[prefix] : all;
  const auto bits = own["bits"].count();
  const auto group = own["group_size"].count();
  if (!bits || !group) {
    module.refuse(Code::ambiguous_layout,
                  "MLX shapes do not tell bits from group size; pass the model's --config");
  }
  const std::string_view mode = own["mode"].string();
  return {std::string(mode.empty() ? "affine" : mode), *bits, *group};
}

Coding coding_for(const Module& module, const Settings& settings) {
  const auto& [mode, bits, group] = settings;
  if (mode == "affine" && bits <= 8)
    return {Element::integer, Packing::stream, static_cast<u32>(bits)};
  if (is_one_of(mode, {"mxfp4", "nvfp4"}) && bits == 4) return {Element::e2m1, Packing::stream, 4};
  if (mode == "mxfp8" && bits == 8) return coding_of(DType::F8_E4M3);
  module.refuse(Code::unsupported, "MLX mode {} at {} bits is not supported", quote(mode), bits);
}

}  // namespace

void recognize_mlx(Module& module) {
  const StoredTensor& codes = module.codes;
  if (codes.dtype != DType::U32) return;
  const auto prefix = module.prefix(".weight");
  if (!prefix) return;
  const bool has_parts = module.peek(*prefix, ".scales") || module.peek(*prefix, ".biases");
  if (!has_parts && module.description().metadata_value("format") != "mlx") return;

  module.begin(codes.name);
  const StoredTensor* biases = module.take(*prefix, ".biases");
  const StoredTensor& scales = module.require(*prefix, ".scales");
  const Settings settings = settings_for(module, *prefix);
  const Coding coding = coding_for(module, settings);
  if (codes.rank() < 2 || codes.bytes == 0 || codes.shape.back() * 32 % coding.bits != 0) {
    module.refuse(Code::bad_layout, "{} holds no whole rows of {}-bit codes", codes.type_text(),
                  coding.bits);
  }
  const u64 columns = codes.shape.back() * 32 / coding.bits;
  const Shape grid_shape = with_last_axes(codes.shape, 1, {ceil_div(columns, settings.group)});
  const bool affine = coding.element == Element::integer;
  if (affine) {
    module.expect(scales, is_dense_float, grid_shape);
    module.expect(biases ? *biases : module.require(*prefix, ".biases"), is_dense_float,
                  grid_shape);
  } else {
    module.expect(
        scales, [](DType t) { return t == DType::U8; }, grid_shape);
    if (biases)
      module.refuse(Code::bad_layout, "it has biases, which mode {} has not", settings.mode);
  }

  module.set_rows(coding, with_last_axes(codes.shape, 1, {columns}));
  if (module.description().is_conv1d(*prefix)) module.transpose();
  Recipe& recipe = module.dense.recipe;
  recipe.format =
      fmt::format("mlx {}, {}-bit, group {}", settings.mode, coding.bits, settings.group);
  recipe.block_rows = 1;
  recipe.block_columns = settings.group;
  recipe.has_biases = affine;
  GridTensor grid = scale_grid(scales, recipe.rows, grid_shape.back());
  if (settings.mode == "nvfp4") grid.dtype = DType::F8_E4M3;
  recipe.load_grids = [grid, bias_grid =
                                 GridTensor{biases, grid.rows, grid.columns}](const Grids& grids) {
    grid.read_scales(grids);
    if (bias_grid.tensor) bias_grid.read(grids.matrix, grids.cells, grids.biases);
  };
}

}  // namespace unquant
