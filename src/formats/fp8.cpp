// FP8 weights: plain, or with a scale for the tensor, each row, each block or each 32 columns.
#include <fmt/compile.h>

#include <algorithm>
#include <map>

#include "formats/families.h"
#include "formats/side_tensors.h"

namespace unquant {
namespace {

constexpr BlockSize default_block{128, 128};
constexpr BlockSize mx_block{1, 32};

std::string element_name(DType dtype) { return lowercase(dtype_name(dtype).substr(3)); }

bool holds_exponents(const StoredTensor& scale) {
  return scale.dtype == DType::U8 || scale.dtype == DType::F8_E8M0;
}

Shape grid_shape(const Shape& weight, BlockSize block) {
  const size_t rank = weight.size();
  return with_last_axes(
      weight, 2,
      {ceil_div(weight[rank - 2], block.rows), ceil_div(weight[rank - 1], block.columns)});
}

/// Whether the scale has one value for each index of the weight's first axes: the whole tensor,
/// each expert, each row, or each output channel of a convolution.
bool spans_leading_axes(const Shape& weight, Shape scale) {
  while (!scale.empty() && scale.back() == 1) scale.pop_back();
  return scale.size() <= weight.size() && (scale.size() < weight.size() || weight.size() <= 1) &&
         std::equal(scale.begin(), scale.end(), weight.begin());
}

/// Finds the rule that explains a scale's shape, and sets the module's grid by it.
class ScaleRules {
 public:
  ScaleRules(Module& module, DType element, const StoredTensor& scale)
      : module_(module),
        recipe_(module.dense.recipe),
        scale_(scale),
        weight_(module.codes.shape),
        shape_(scale.shape),
        element_(element) {
    // ModelOpt keeps a block grid as [rows, 1, columns, 1].
    if (weight_.size() == 2 && shape_.size() == 4 && shape_[1] == 1 && shape_[3] == 1) {
      shape_ = {shape_[0], shape_[2]};
    }
    module.set_rows(coding_of(element), weight_);
  }

  void apply(bool tiled) {
    if (!is_scale_type(scale_.dtype) && !is_fp8(scale_.dtype)) {
      module_.refuse(Code::bad_layout, "its scale {} has the type {}", quote(scale_.name),
                     dtype_name(scale_.dtype));
    }
    if (tiled) return use_tiles();
    refuse_if_perhaps_tiled();
    if (try_last_axis() || try_stated_blocks()) return;
    if (spans_leading_axes(weight_, shape_)) return use_leading_axes();
    if (weight_.size() >= 2 && holds_exponents(scale_) && shape_ == grid_shape(weight_, mx_block)) {
      return use_blocks(mx_block);
    }
    refuse();
  }

 private:
  std::vector<BlockSize> stated_blocks() const {
    if (module_.options().block_size) return {*module_.options().block_size};
    const auto& stated = module_.description().block_sizes;
    return stated.empty() ? std::vector{default_block} : stated;
  }

  void set_grid(BlockSize block, std::string_view words) {
    recipe_.format = fmt::format(FMT_COMPILE("fp8 {}, {}"), element_name(element_), words);
    recipe_.block_rows = block.rows;
    recipe_.block_columns = block.columns;
    recipe_.positive_scales = true;
    grid_ = scale_grid(scale_, ceil_div(recipe_.rows, block.rows),
                       ceil_div(recipe_.columns, block.columns));
    recipe_.load_grids = [grid = grid_](const Grids& grids) { grid.read_scales(grids); };
  }

  void use_blocks(BlockSize block) {
    const bool mx = block == mx_block && holds_exponents(scale_);
    set_grid(block, mx ? "mx" : fmt::format(FMT_COMPILE("block {}x{}"), block.rows, block.columns));
  }

  void use_tiles() {
    if (weight_.size() < 2) refuse();
    set_grid(mx_block, "mx, tiled scales");
    const Shape tiles = tiled_shape(grid_.rows, grid_.columns);
    module_.expect(
        scale_, [](DType t) { return t == DType::U8 || t == DType::F8_E8M0; },
        with_last_axes(weight_, 2, {tiles[0], tiles[1]}));
    recipe_.load_grids = [grid = grid_](const Grids& grids) { grid.read_tiled_scales(grids); };
  }

  /// ComfyUI tiles every MX grid, and a grid of whole tiles has the same shape either way.
  void refuse_if_perhaps_tiled() const {
    if (!module_.description().comfy || !module_.options().detect || weight_.size() != 2) return;
    const Shape grid = grid_shape(weight_, mx_block);
    if (!holds_exponents(scale_) || shape_ != grid || tiled_shape(grid[0], grid[1]) != grid) return;
    module_.refuse(Code::ambiguous_layout,
                   "ComfyUI's metadata does not call it mxfp8, so its scales may or may not be "
                   "tiled; --no-detect with --scale takes them as plain rows");
  }

  void use_leading_axes() {
    const u64 count = scale_.elements();
    if (count == recipe_.matrices) {
      return set_grid({whole_axis, whole_axis}, count == 1 ? "per tensor" : "per expert");
    }
    if (count > 0) {
      recipe_.matrices = 1;
      recipe_.rows = count;
      recipe_.columns = recipe_.pitch = module_.codes.elements() / count;
    }
    set_grid({1, whole_axis}, count == 1 ? "per tensor" : "per row");
  }

  bool try_stated_blocks() {
    if (weight_.size() < 2 || scale_.elements() == 1) return false;
    std::vector<BlockSize> fitting = stated_blocks();
    std::erase_if(fitting, [&](BlockSize block) { return grid_shape(weight_, block) != shape_; });
    if (fitting.size() > 1) {
      module_.refuse(
          Code::ambiguous_layout,
          "several of the config's block sizes fit its scale; choose with --block-size RxC");
    }
    if (!fitting.empty()) use_blocks(fitting.front());
    return !fitting.empty();
  }

  /// Fused experts stored [E, in, out]. FBGEMM shapes one of these scales [E, out, 1].
  bool try_last_axis() {
    if (weight_.size() != 3 || weight_[2] == 1 || module_.codes.name.ends_with("weight"))
      return false;
    const bool as_row = shape_ == Shape{weight_[0], 1, weight_[2]};
    const bool as_column =
        shape_ == Shape{weight_[0], weight_[2], 1} && scale_.name == module_.codes.name + "_scale";
    if (as_column && weight_[1] == weight_[2] && module_.description().method != "fbgemm_fp8") {
      if (module_.description().declared) return false;
      module_.refuse(Code::ambiguous_layout,
                     "{} could run along either axis; pass the model's --config",
                     quote(scale_.name));
    }
    if (as_row || as_column) set_grid({whole_axis, 1}, "per column");
    return as_row || as_column;
  }

  [[noreturn]] void refuse() const {
    std::string expected;
    if (weight_.size() >= 2) {
      const BlockSize block = stated_blocks().front();
      expected = fmt::format(": blocks of {}x{} would need {}", block.rows, block.columns,
                             shape_text(grid_shape(weight_, block)));
    }
    module_.refuse(Code::scale_shape,
                   "no rule explains its scale {} of shape {} for a weight of {}{}; if the blocks "
                   "have another size, pass --block-size RxC",
                   quote(scale_.name), shape_text(scale_.shape), shape_text(weight_), expected);
  }

  Module& module_;
  Recipe& recipe_;
  const StoredTensor& scale_;
  const Shape& weight_;
  Shape shape_;
  DType element_;
  GridTensor grid_;
};

/// compressed-tensors may add a zero point and a group for each column.
void add_optional_parts(Module& module, const std::string& prefix, const StoredTensor& scale) {
  require_stated_parts(module, prefix, module.description().schemes_for(true, 8));
  Recipe& recipe = module.dense.recipe;
  const u64 groups = ceil_div(recipe.columns, recipe.block_columns);
  if (const StoredTensor* zeros = module.take(prefix, ".weight_zero_point")) {
    module.expect(
        *zeros, [](DType t) { return is_fp8(t) || is_dense_float(t) || is_integer(t); },
        scale.shape);
    const GridTensor grid{zeros, ceil_div(recipe.rows, recipe.block_rows), groups};
    recipe.has_zeros = true;
    recipe.load_grids = [grid, scales = recipe.load_grids](const Grids& grids) {
      scales(grids);
      grid.read(grids.matrix, grids.cells, grids.zeros);
    };
  }
  take_column_groups(module, prefix, groups);
  module.fold_input_scale(prefix);
}

void apply_scale(Module& module, DType element, const StoredTensor& scale) {
  const auto prefix = module.options().detect ? module.prefix(".weight") : std::nullopt;
  ScaleRules(module, element, scale).apply(prefix && module.comfy_format(*prefix) == "mxfp8");
  if (prefix) add_optional_parts(module, *prefix, scale);
}

/// Gains are called `scale` too: a norm's, or one for each of a matrix's inputs.
bool is_gain(const Module& module, const StoredTensor& scale) {
  if (!scale.name.ends_with(".scale") || scale.elements() == 1) return false;
  const Shape& weight = module.codes.shape;
  return weight.size() < 2 ||
         (!module.description().declared && scale.shape == Shape{weight.back()} &&
          !spans_leading_axes(weight, scale.shape));
}

/// Applies the scale called `name` + `ending`, if there is one.
bool try_scale(Module& module, DType element, std::string_view name, std::string_view ending) {
  const StoredTensor* scale = module.peek(name, ending);
  if (scale ? is_gain(module, *scale) : !module.is_lost(name, ending)) return false;
  module.begin(module.codes.name);
  apply_scale(module, element, module.require(name, ending));
  return true;
}

bool try_scale_names(Module& module, DType element) {
  const std::string_view weight = module.codes.name;
  const auto try_any = [&](std::string_view name, Words endings) {
    return std::ranges::any_of(
        endings, [&](auto ending) { return try_scale(module, element, name, ending); });
  };
  if (try_any(weight, {"_scale_inv", "_scale"})) return true;
  return last_component(weight) == "weight"
             ? try_any(module_of(weight), {"scale_weight", "qscale_weight", "scale"})
             : try_any(weight, {"_weight_scale"});
}

}  // namespace

std::optional<std::string> paired_scale_name(const ScalePair& pair, std::string_view weight) {
  const std::string_view pattern = pair.weight;
  const size_t star = pattern.find('*');
  if (star == std::string_view::npos)
    return pattern == weight ? std::optional(pair.scale) : std::nullopt;
  if (weight.size() + 1 < pattern.size() || !weight.starts_with(pattern.substr(0, star)) ||
      !weight.ends_with(pattern.substr(star + 1))) {
    return std::nullopt;
  }
  std::string scale = pair.scale;
  if (const size_t place = scale.find('*'); place != std::string::npos) {
    scale.replace(place, 1, weight.substr(star, weight.size() + 1 - pattern.size()));
  }
  return scale;
}

void recognize_paired_fp8(Module& module) {
  if (!is_fp8(module.codes.dtype)) return;
  for (const ScalePair& pair : module.options().pairs) {
    const auto name = paired_scale_name(pair, module.codes.name);
    if (!name) continue;
    // Several weights may share one scale, so it need not be unclaimed.
    const StoredTensor* scale = module.scope().weights.find(*name);
    // A pattern for the matrices catches the norms too.
    if (!scale && !module.is_lost(*name) && module.codes.rank() < 2 && contains(pair.weight, "*"))
      continue;
    module.begin(module.codes.name);
    if (!scale) {
      module.refuse(Code::missing_part,
                    "--scale pairs it with {}, which is not there; see --scales-from",
                    quote(*name));
    }
    if (!module.take(*name)) module.dense.recipe.parts.push_back(scale);
    return apply_scale(module, module.codes.dtype, *scale);
  }
}

void recognize_scaled_fp8(Module& module) {
  const StoredTensor& codes = module.codes;
  DType element = codes.dtype;
  if (!is_fp8(element) && element != DType::U8) return;
  const auto prefix = module.description().comfy ? module.prefix(".weight") : std::nullopt;
  const std::string comfy = prefix ? module.comfy_format(*prefix) : "";
  if (element == DType::U8) {
    if (!is_one_of(comfy, {"float8_e4m3fn", "float8_e5m2", "mxfp8"})) return;
    element = comfy == "float8_e5m2" ? DType::F8_E5M2 : DType::F8_E4M3;
  }

  if (try_scale_names(module, element)) return;
  // ComfyUI's plain FP8 needs no scale, but one shard alone cannot show that it has none.
  const bool partial = module.scope().weights.extent == WeightSet::Extent::lone_shard;
  if (comfy == "mxfp8" || codes.dtype == DType::U8 || (partial && !comfy.empty())) {
    module.begin(codes.name);
    module.require(codes.name, "_scale");
  }
}

void recognize_plain_fp8(Module& module) {
  if (!is_fp8(module.codes.dtype)) return;
  module.begin(module.codes.name);
  module.dense.shape = module.codes.shape;
  module.dense.recipe = plain_recipe(module.codes);
  module.dense.recipe.format = fmt::format("fp8 {}, no scale", element_name(module.codes.dtype));
}

}  // namespace unquant
