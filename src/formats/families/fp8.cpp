// FP8 with a scale.
//
//   P.weight   any FP8 type [..., N, K]; fused experts are a bare X
//   its scale  P.weight_scale_inv, P.weight_scale, P.scale_weight, P.qscale_weight or P.scale;
//              X_scale_inv, X_scale or X_weight_scale
//
//   W[n,k] = q[n,k] * s[n / R, k / C]   It multiplies, even where its name says "inv".
//
// The scale's shape says what R and C are: the whole matrix, a row, a column, 32 columns (MXFP8),
// or a block of the size that the config states. Edge blocks are short, so that size can never be
// found by dividing shapes. Only a scale [N, n, 1] stands for n equal groups in each row.
//
// Defined by deepseek-ai/DeepSeek-V3, inference/kernel.py.
#include <fmt/compile.h>

#include <algorithm>

#include "formats/schemes.h"
#include "formats/weight.h"

namespace unquant::fp8 {
namespace {

constexpr BlockSize default_block{128, 128};
constexpr BlockSize mx_block{1, 32};

void describe(Description& about, Findings& /*findings*/) {
  about.add_block_size("weight_block_size", about.setting("weight_block_size"));
  about.add_block_size("block_size_out and block_size_in", about.setting("block_size_out"),
                       about.setting("block_size_in"));
  if (about.word("activation_scheme") == "static") about.activation_scales = ActivationScales::all;
  about.quantizes_every_linear |= is_one_of(about.method, {"fp8", "mxfp8", "fbgemm_fp8"});
}

/// Whether the scale has one value for each index of the weight's first axes: the whole tensor,
/// each expert, each row, or each output channel of a convolution.
bool spans_leading_axes(const Shape& weight, Shape scale) {
  while (!scale.empty() && scale.back() == 1) scale.pop_back();
  return scale.size() <= weight.size() && (scale.size() < weight.size() || weight.size() <= 1) &&
         std::equal(scale.begin(), scale.end(), weight.begin());
}

/// Finds the rule that explains a scale's shape, and sets the weight's grid by it.
class ScaleRules {
 public:
  ScaleRules(Weight& weight, DType element, const StoredTensor& scale, const LayerSpec& spec)
      : weight_(weight),
        scale_(scale),
        spec_(spec),
        codes_(weight.codes().shape),
        shape_(scale.shape),
        element_(element) {
    // Some writers keep a block grid as [rows, 1, columns, 1].
    if (codes_.size() == 2 && shape_.size() == 4 && shape_[1] == 1 && shape_[3] == 1)
      shape_ = {shape_[0], shape_[2]};
    weight.set_rows(coding_of(element), codes_);
  }

  void apply() {
    if (!is_dense_float(scale_.dtype) && !is_exponent(scale_.dtype) && !is_fp8(scale_.dtype))
      weight_.refuse(Code::bad_layout, "its scale {} has the type {}", quote(scale_.name),
                     dtype_name(scale_.dtype));
    if (spec_.swizzled_mx_scales) return use_swizzled();
    refuse_if_perhaps_swizzled();
    if (try_row_parts() || try_row_groups() || try_columns() || try_last_axis() ||
        try_stated_blocks())
      return;
    if (spans_leading_axes(codes_, shape_)) return use_leading_axes();
    if (has_mx_shape()) return use_blocks(mx_block);
    refuse();
  }

 private:
  bool has_mx_shape() const {
    return codes_.size() >= 2 && is_exponent(scale_.dtype) &&
           shape_ == block_grid(codes_, mx_block);
  }

  std::vector<BlockSize> stated_blocks() const {
    if (weight_.options().block_size) return {*weight_.options().block_size};
    if (spec_.block) return {*spec_.block};
    const Description& about = weight_.about();
    if (!about.bad_block_size.empty()) return {};
    return about.block_sizes.empty() ? std::vector{default_block} : about.block_sizes;
  }

  Parameter& set_grid(BlockSize block, std::string_view words) {
    weight_.recipe.format =
        fmt::format(FMT_COMPILE("fp8 {}, {}"), lowercase(dtype_name(element_).substr(3)), words);
    weight_.recipe.scale_rule = ScaleRule::positive;
    Parameter& grid = weight_.set_scales(scale_, block);
    if (weight_.about().reciprocal_scales) {
      grid.transform = Transform::reciprocal;
      weight_.recipe.format += ", inverse scales";
    }
    return grid;
  }

  void use_blocks(BlockSize block) {
    const bool mx = block == mx_block && is_exponent(scale_.dtype);
    set_grid(block, mx ? "mx" : fmt::format(FMT_COMPILE("block {}x{}"), block.rows, block.columns));
  }

  void use_swizzled() {
    if (codes_.size() < 2) refuse();
    Parameter& grid = set_grid(mx_block, "mx, tiled scales");
    grid.layout = Layout::swizzled;
    const Shape stored = swizzled_shape(grid.rows, grid.columns);
    weight_.expect(scale_, is_exponent, with_last_axes(codes_, 2, {stored[0], stored[1]}));
  }

  /// Files that label their layers swizzle every MX grid, and a grid of whole tiles has the same
  /// shape either way.
  void refuse_if_perhaps_swizzled() const {
    if (!weight_.about().labels_layers || !weight_.options().detect || codes_.size() != 2) return;
    if (!has_mx_shape() || swizzled_shape(shape_[0], shape_[1]) != shape_) return;
    weight_.refuse(
        Code::ambiguous_layout,
        "the file's metadata does not call it mxfp8, so its scales may or may not be "
        "tiled; only if you know that they are not, pass --no-detect and pair them with --scale");
  }

  void use_leading_axes() {
    Recipe& recipe = weight_.recipe;
    const u64 count = scale_.elements();
    if (count == recipe.matrices) {
      set_grid({whole_axis, whole_axis}, count == 1 ? "per tensor" : "per expert");
      return;
    }
    if (count > 0) {
      recipe.matrices = 1;
      recipe.rows = count;
      recipe.columns = recipe.pitch = weight_.codes().elements() / count;
    }
    set_grid({1, whole_axis}, count == 1 ? "per tensor" : "per row");
  }

  bool try_stated_blocks() {
    if (codes_.size() < 2 || scale_.elements() == 1) return false;
    std::vector<BlockSize> fitting = stated_blocks();
    std::erase_if(fitting, [&](BlockSize block) { return block_grid(codes_, block) != shape_; });
    if (fitting.size() > 1)
      weight_.refuse(
          Code::ambiguous_layout,
          "several of the config's block sizes fit its scale; choose with --block-size RxC");
    if (!fitting.empty()) use_blocks(fitting.front());
    return !fitting.empty();
  }

  /// musubi-tuner gives a weight [N, K] the scale [N, n, 1]. Its groups are always whole, so here
  /// the shapes do give their size.
  bool try_row_groups() {
    if (codes_.size() != 2 || shape_.size() != 3 || shape_[0] != codes_[0] || shape_[2] != 1 ||
        shape_[1] < 2 || codes_[1] == 0 || codes_[1] % shape_[1] != 0)
      return false;
    use_blocks({1, codes_[1] / shape_[1]});
    return true;
  }

  bool try_columns() {
    if (!spec_.column_scales || codes_.size() != 2 || shape_ != Shape{codes_[1]}) return false;
    set_grid({whole_axis, 1}, "per column");
    return true;
  }

  /// Whether a scale of shape `grid` shows that the blocks of `codes` start afresh in each part.
  bool is_in_parts(const Shape& codes, const Shape& grid, BlockSize block) const {
    const RowParts& parts = spec_.row_parts;
    if (codes.size() != 2 || codes[0] == 0 || codes[0] % parts.count != 0) return false;
    const Shape whole = block_grid(codes, block);
    return grid == Shape{parts.count * ceil_div(codes[0] / parts.count, block.rows), whole[1]} &&
           (parts.even_if_one_grid_fits || grid != whole);
  }

  /// Each part becomes a matrix of its own, with a grid of its own.
  Parameter& use_row_parts(BlockSize block) {
    Recipe& recipe = weight_.recipe;
    recipe.matrices = spec_.row_parts.count;
    recipe.rows /= recipe.matrices;
    recipe.matrix_pitch = recipe.rows * recipe.pitch;
    return set_grid(
        block, fmt::format("block {}x{} in {} parts", block.rows, block.columns, recipe.matrices));
  }

  bool try_row_parts() {
    if (spec_.row_parts.count == 1 || codes_.size() != 2) return false;
    for (const BlockSize block : stated_blocks()) {
      if (!spec_.row_parts.continues.empty()) {
        if (try_continued_parts(block)) return true;
      } else if (is_in_parts(codes_, shape_, block)) {
        use_row_parts(block);
        return true;
      }
    }
    return false;
  }

  /// Handles row parts that start inside the last block of another weight's parts (see mimo.cpp).
  /// This weight's scale has an ordinary shape, so only the other weight's scale shows it.
  bool try_continued_parts(BlockSize block) {
    const RowParts& parts = spec_.row_parts;
    const WeightSet& set = weight_.scope().weights;
    const StoredTensor* before = set.find(parts.continues);
    if (shape_.size() != 2 || shape_[0] == codes_[0] || (before && !is_fp8(before->dtype)))
      return false;
    const std::string scale_name =
        std::string(module_of(parts.continues)).append(last_component(scale_.name));
    const StoredTensor* its_scale = set.find(scale_name);
    if (!before || !its_scale) {
      weight_.refuse(Code::missing_part,
                     "its first rows may use the scales of {}, which is not at hand with them; is "
                     "a shard missing?",
                     quote(parts.continues));
    }
    if (!is_in_parts(before->shape, its_scale->shape, block)) return false;

    const u64 rows_before = before->shape[0] / parts.count;
    const u64 blocks_before = ceil_div(rows_before, block.rows);
    const u64 blocks = ceil_div(rows_before + codes_[0] / parts.count, block.rows) - blocks_before;
    if (codes_[0] % parts.count != 0 || before->shape[1] != codes_[1] ||
        its_scale->dtype != scale_.dtype ||
        shape_ != Shape{parts.count * blocks, its_scale->shape[1]})
      weight_.refuse(Code::scale_shape, "its scale {} does not go on from those of {}",
                     scale_.type_text(), quote(parts.continues));
    Parameter& grid = use_row_parts(block);
    grid.rows = blocks;
    Parameter first_row = grid;
    first_row.role = Role::first_scale_row;
    first_row.tensor = its_scale;
    first_row.rows = blocks_before;
    weight_.recipe.row_phase = rows_before % block.rows;
    weight_.recipe.parameters.push_back(first_row);
    weight_.recipe.parts.push_back(its_scale);
    return true;
  }

  /// Fused experts stored [E, in, out]. FBGEMM shapes one of these scales [E, out, 1].
  bool try_last_axis() {
    const std::string& name = weight_.codes().name;
    if (codes_.size() != 3 || codes_[2] == 1 || name.ends_with("weight")) return false;
    const bool as_row = shape_ == Shape{codes_[0], 1, codes_[2]};
    const bool as_column =
        shape_ == Shape{codes_[0], codes_[2], 1} && scale_.name == name + "_scale";
    if (as_column && codes_[1] == codes_[2] && weight_.about().method != "fbgemm_fp8") {
      if (weight_.about().declared) return false;
      weight_.refuse(Code::ambiguous_layout,
                     "{} could run along either axis; pass the model's --config",
                     quote(scale_.name));
    }
    if (as_row || as_column) set_grid({whole_axis, 1}, "per column");
    return as_row || as_column;
  }

  [[noreturn]] void refuse() const {
    const std::vector<BlockSize> blocks = stated_blocks();
    std::string detail;
    if (blocks.empty()) {
      detail =
          fmt::format(": the config's {}, which is no block size", weight_.about().bad_block_size);
    } else if (codes_.size() >= 2) {
      detail = fmt::format(": blocks of {}x{} would need {}", blocks.front().rows,
                           blocks.front().columns, shape_text(block_grid(codes_, blocks.front())));
    }
    // Trying sizes until one fits gives wrong values, so --block-size is suggested only if no size
    // is stated.
    const Description& about = weight_.about();
    if (!spec_.block && about.block_sizes.empty() && !blocks.empty()) {
      detail += about.declared ? "; if you know the size of the blocks, pass --block-size RxC"
                               : "; pass the model's --config, or --block-size RxC if you know the "
                                 "size of the blocks";
    }
    weight_.refuse(Code::scale_shape,
                   "no rule explains its scale {} of shape {} for a weight of {}{}",
                   quote(scale_.name), shape_text(scale_.shape), shape_text(codes_), detail);
  }

  Weight& weight_;
  const StoredTensor& scale_;
  const LayerSpec& spec_;
  const Shape& codes_;
  Shape shape_;  // The scale's shape, without axes that mean nothing.
  DType element_;
};

/// Under --no-detect a name says nothing, so no producer is asked about the module.
std::optional<std::string_view> detected_module(const Weight& weight) {
  return weight.options().detect ? weight.module(".weight") : std::nullopt;
}

void apply_scale(Weight& weight, DType element, const StoredTensor& scale, const LayerSpec& spec) {
  ScaleRules(weight, element, scale, spec).apply();
  if (const auto module = detected_module(weight)) weight.amend(*module);
}

LayerSpec spec_of(const Weight& weight) {
  const auto module = detected_module(weight);
  return module ? weight.spec(*module) : LayerSpec();
}

/// Gains are called `scale` too: a norm's, or one for each of a matrix's inputs.
bool is_gain(const Weight& weight, const StoredTensor& scale) {
  if (!scale.name.ends_with(".scale") || scale.elements() == 1) return false;
  const Shape& shape = weight.codes().shape;
  return shape.size() < 2 || (!weight.about().declared && scale.shape == Shape{shape.back()} &&
                              !spans_leading_axes(shape, scale.shape));
}

/// Begins the weight and takes its scale, if it has one under a usual name.
const StoredTensor* take_scale(Weight& weight) {
  const std::string_view name = weight.codes().name;
  const auto take_any = [&](std::string_view stem, Words endings) -> const StoredTensor* {
    for (const std::string_view ending : endings) {
      const StoredTensor* scale = weight.peek(stem, ending);
      if (scale ? is_gain(weight, *scale) : !weight.is_lost(stem, ending)) continue;
      weight.begin(name);
      return &weight.require(stem, ending);
    }
    return nullptr;
  };
  if (const StoredTensor* scale = take_any(name, {"_scale_inv", "_scale"})) return scale;
  return last_component(name) == "weight"
             ? take_any(module_of(name), {"scale_weight", "qscale_weight", "scale"})
             : take_any(name, {"_weight_scale"});
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (!is_fp8(codes.dtype) && codes.dtype != DType::U8) return;
  const LayerSpec spec = spec_of(weight);
  if (codes.dtype == DType::U8 && !spec.fp8_element) return;
  const DType element = codes.dtype == DType::U8 ? *spec.fp8_element : codes.dtype;
  const StoredTensor* scale = take_scale(weight);
  if (const auto module = weight.module(".weight"); module && !scale)
    scale = take_table_scale(weight, *module, "weight_scale");
  if (scale) return apply_scale(weight, element, *scale, spec);

  // A layer labelled as plain FP8 needs no scale, but one shard alone cannot show that it has none.
  const bool partial = weight.scope().weights.extent == WeightSet::Extent::lone_shard;
  if (spec.needs_scale || codes.dtype == DType::U8 || (partial && spec.labelled)) {
    weight.begin(codes.name);
    weight.require(codes.name, "_scale");
  }
}

/// Recognises an FP8 weight whose scale the user has named with --scale WEIGHT=SCALE.
void recognize_paired(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (!is_fp8(codes.dtype)) return;
  for (const ScalePair& pair : weight.options().pairs) {
    const auto name = pair.scale_of(codes.name);
    if (!name) continue;
    const StoredTensor* scale = weight.scope().weights.find(*name);
    // A `*` that is meant for the matrices matches norms too, which have no scale.
    if (!scale && !weight.is_lost(*name) && codes.rank() < 2 && contains(pair.weight, "*"))
      continue;
    weight.begin(codes.name);
    if (!scale)
      weight.refuse(Code::missing_part,
                    "--scale pairs it with {}, which is not there; see --scales-from",
                    quote(*name));
    weight.share(*scale);
    return apply_scale(weight, codes.dtype, *scale, spec_of(weight));
  }
}

std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  const bool of_experts =
      scope.about.declared &&
      is_one_of(last_component(tensor.name), {"gate_up_proj_scale", "down_proj_scale"});
  return of_experts ? strip_suffix(tensor.name, "_scale") : std::nullopt;
}

}  // namespace

Family family() {
  return {
      .name = "FP8",
      .summary = "E4M3 and E5M2: plain, or scaled by tensor, row, column or block; MXFP8",
      .methods = {"fp8", "fbgemm_fp8", "mxfp8"},
      .method_keys = {"qformat_weight"},
      .keys =
          {
              .read = {"weight_block_size", "activation_scheme", "qformat_weight", "block_size_out",
                       "block_size_in"},
              .harmless = {"fmt", "scale_fmt", "modules_to_convert", "dequantize",
                           "activation_scale_ub", "qscheme_*", "qdynamic_act",
                           "use_ue8m0_for_qscales", "quantize_kv_a"},
              .values = {{{"format", "checkpoint_format"},
                          {"*fp8*", "*float8*", "*e4m3*", "*e5m2*"}},
                         {{"qformat_weight"}, {"fp8_e4m3", "fp8_e5m2"}}},
          },
      .model_keys = {"ple_embedding_dtype"},
      .metadata_keys = {{"quantization"}, {"scale", "quantization"}},
      .parts = {"weight_scale", "weight_scale_inv", "qscale_weight"},
      .part_suffixes = {"_scale_inv", "_weight_scale"},
      .describe = describe,
      .recognize_first = recognize_paired,
      .recognize = recognize,
      .owner_of = owner_of,
      .alphabet = float_codes,
  };
}

}  // namespace unquant::fp8
