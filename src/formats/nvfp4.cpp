// NVFP4: E2M1 nibbles, an E4M3 scale for each 16 along a row, and one F32 scale over those.
#include "decode/floats.h"
#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

constexpr u64 nvfp4_group = 16;

enum class Layout : u8 { modelopt, compressed_tensors, comfy };

/// ModelOpt and ComfyUI use the same names and, mostly, the same shapes.
Layout choose_layout(const Module& module, std::string_view prefix) {
  if (const auto assumed = module.options().nvfp4) {
    return *assumed == FormatOptions::Nvfp4Layout::comfy ? Layout::comfy : Layout::modelopt;
  }
  const Description& about = module.description();
  if (about.method == "quark") {
    module.refuse(Code::unsupported,
                  "Quark's NVFP4 is not supported: its global scale is unverified");
  }
  const bool comfy = module.comfy_format(prefix) == "nvfp4";
  // ModelOpt's diffusion exporter writes this key, and records neither its tiling nor its order.
  const bool exported = about.metadata.contains("quantization_config");
  if (comfy && !exported) return Layout::comfy;
  const bool modelopt = about.method.starts_with("modelopt") || !about.config.modelopt.is_null() ||
                        !about.word("quant_algo").empty() ||
                        !about.word("moe_quant_algo").empty() ||
                        about.metadata_value("quantization") == "nvfp4";
  if (modelopt && !comfy && about.comfy_layers.is_null()) return Layout::modelopt;
  module.refuse(Code::ambiguous_layout,
                "NVFP4 has two layouts with these names and shapes, and nothing says which this "
                "is; pass --assume nvfp4=modelopt or --assume nvfp4=comfy");
}

void check_parts(const Module& module, const StoredTensor& scales, const StoredTensor& global,
                 Layout layout) {
  const Shape& packed = module.codes.shape;
  const size_t rank = packed.size();
  if (rank < 2 || packed.back() > UINT64_MAX / 2) {
    module.refuse(Code::bad_layout, "NVFP4 codes cannot have the shape {}", shape_text(packed));
  }
  if (rank == 3 && scales.shape == Shape{packed[0], packed[1] / 8, packed[2]}) {
    module.refuse(Code::unsupported, "NVFP4 packed along the middle axis is not supported");
  }
  Shape grid{packed[rank - 2], ceil_div(2 * packed.back(), nvfp4_group)};
  if (layout == Layout::comfy) grid = tiled_shape(grid[0], grid[1]);
  module.expect(
      scales, [](DType t) { return t == DType::F8_E4M3 || t == DType::U8; },
      with_last_axes(packed, 2, {grid[0], grid[1]}));

  if (rank == 3 && global.shape == Shape{packed[0], 2}) {
    module.refuse(Code::unsupported, "NVFP4 with two global scales an expert is not supported");
  }
  const bool per_expert = rank == 3 && global.shape == Shape{packed[0]};
  if (!is_dense_float(global.dtype) || (global.elements() != 1 && !per_expert)) {
    module.refuse(Code::scale_shape, "its global scale {} is {}, not one value", quote(global.name),
                  global.type_text());
  }
}

}  // namespace

void recognize_nvfp4(Module& module) {
  const StoredTensor& codes = module.codes;
  if (codes.dtype != DType::U8) return;
  const auto packed_prefix = module.prefix(".weight_packed");
  const auto prefix = packed_prefix ? packed_prefix : module.prefix(".weight");
  const std::string stem = prefix ? *prefix + ".weight" : codes.name + "_weight";
  const std::string global_name = stem + (packed_prefix ? "_global_scale" : "_scale_2");
  const StoredTensor* block_scales = module.peek(stem, "_scale");
  if (!module.peek(global_name) && !(block_scales && block_scales->dtype == DType::F8_E4M3)) return;

  module.begin(prefix ? stem : codes.name);
  module.take(global_name);
  const StoredTensor& scales = module.require(stem, "_scale");
  const StoredTensor* global = module.scope().weights.find(global_name);
  if (!global) module.require(global_name);
  const Layout layout = packed_prefix ? Layout::compressed_tensors
                                      : choose_layout(module, prefix.value_or(codes.name));
  check_parts(module, scales, *global, layout);

  const Packing packing = layout == Layout::comfy ? Packing::high_first : Packing::stream;
  module.set_rows({Element::e2m1, packing, 4},
                  with_last_axes(codes.shape, 1, {2 * codes.shape.back()}));
  Recipe& recipe = module.dense.recipe;
  recipe.format = layout == Layout::comfy      ? "nvfp4, ComfyUI"
                  : layout == Layout::modelopt ? "nvfp4, ModelOpt"
                                               : "nvfp4, compressed-tensors";
  recipe.block_rows = 1;
  recipe.block_columns = nvfp4_group;
  const GridTensor grid{&scales, recipe.rows, ceil_div(recipe.columns, nvfp4_group),
                        DType::F8_E4M3};
  recipe.load_grids = [grid, global, layout](const Grids& grids) {
    layout == Layout::comfy ? grid.read_tiled_scales(grids) : grid.read_scales(grids);
    const float factor = read_float(*global, global->elements() == 1 ? 0 : grids.matrix);
    if (!is_finite(factor)) {
      fail(Code::bad_scale, global->location(), "the global scale {} is {}", quote(global->name),
           factor);
    }
    // Multiplying by the reciprocal would round differently.
    if (layout == Layout::compressed_tensors) {
      for (float& scale : grids.scales) scale /= factor;
    } else {
      for (float& scale : grids.scales) scale *= factor;
    }
  };
  if (prefix) module.fold_input_scale(*prefix);
}

}  // namespace unquant
