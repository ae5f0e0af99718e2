// MLX: b-bit codes in groups along each row, in one of four modes.
//
//   P.weight   U32 [..., N, K*b/32]   a stream along each row
//   P.scales   [..., N, K/group]      floats in mode affine; else U8, as E8M0 or (nvfp4) E4M3
//   P.biases   [..., N, K/group]      in mode affine only
//
//   W = q * scale + bias,  where q is unsigned (affine), E2M1 (mxfp4, nvfp4) or E4M3 (mxfp8)
//
// mlx-lm also rearranges some architectures as it loads them, and saves them so:
//
//   B.switch_mlp.X.weight   [E, N, K]    the weights B.experts.e.X of all experts, stacked
//   A.embed_q.weight        [H, R, Dk]   for each head, the keys' rows of A.kv_b_proj, transposed
//   A.unembed_out.weight    [H, Dv, R]   and the values' rows, which follow them there
//
// Defined by ml-explore/mlx, mlx/ops.cpp, and ml-explore/mlx-lm, each model's `sanitize`.
#include <algorithm>
#include <array>

#include "architecture/rearranging.h"
#include "formats/recognize.h"
#include "formats/weight.h"
#include "tensor/output_tensor.h"

namespace unquant::mlx {
namespace {

struct Mode {
  std::string_view name;
  Element element;
  u64 bits;
  u64 group;
};

// With the width and the group size that each has by default.
constexpr std::array<Mode, 4> modes{{{"affine", Element::integer, 4, 64},
                                     {"mxfp4", Element::e2m1, 4, 32},
                                     {"nvfp4", Element::e2m1, 4, 16},
                                     {"mxfp8", Element::e4m3, 8, 32}}};

/// A module's own entry replaces the top-level settings whole, and a null is the mode's default.
Mode find_mode(const Weight& weight, std::string_view module) {
  const Config& config = weight.about().config;
  const Json& all = config.model["quantization"].otherwise(config.quantization());
  const bool has_entry = all[module].is_object();
  const Json& own = has_entry ? all[module] : all;
  if (!has_entry && (!own.has("bits") || !own.has("group_size")))
    weight.refuse(Code::ambiguous_layout,
                  "MLX shapes do not tell bits from group size; pass the model's --config");

  const std::string name = own["mode"].is_set() ? stated_word(own["mode"], "mode") : "affine";
  const auto* known = std::ranges::find(modes, name, &Mode::name);
  if (known == modes.end())
    weight.refuse(Code::unsupported, "MLX mode {} is not supported", quote(name));
  Mode mode = *known;
  mode.bits = stated_count(own["bits"], "bits").value_or(mode.bits);
  mode.group = stated_count(own["group_size"], "group_size").value_or(mode.group);
  if (mode.element == Element::integer ? mode.bits > 8 : mode.bits != known->bits)
    weight.refuse(Code::unsupported, "MLX mode {} at {} bits is not supported", quote(name),
                  mode.bits);
  return mode;
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U32) return;
  const auto module = weight.module(".weight");
  if (!module) return;
  const bool has_parts = weight.peek(*module, ".scales") || weight.peek(*module, ".biases");
  if (!has_parts && weight.about().metadata_value("format") != "mlx") return;

  weight.begin(codes.name);
  const StoredTensor* biases = weight.take(*module, ".biases");
  const StoredTensor& scales = weight.require(*module, ".scales");
  if (weight.take(*module, ".global_scale"))
    weight.refuse(Code::unsupported, "MLX with a global_scale is not supported");
  const Mode mode = find_mode(weight, *module);
  if (codes.rank() < 2 || codes.bytes == 0 || codes.shape.back() * 32 % mode.bits != 0)
    weight.refuse(Code::bad_layout, "{} holds no whole rows of {}-bit codes", codes.type_text(),
                  mode.bits);
  const u64 columns = codes.shape.back() * 32 / mode.bits;
  const Shape grid = with_last_axes(codes.shape, 1, {ceil_div(columns, mode.group)});
  if (mode.element == Element::integer) {
    weight.expect(scales, is_dense_float, grid);
    weight.expect(biases ? *biases : weight.require(*module, ".biases"), is_dense_float, grid);
  } else {
    weight.expect(scales, is_dtype<DType::U8>, grid);
    if (biases) weight.refuse(Code::bad_layout, "it has biases, which mode {} has not", mode.name);
  }

  weight.set_rows({mode.element, Packing::stream, static_cast<u32>(mode.bits)},
                  with_last_axes(codes.shape, 1, {columns}));
  if (weight.about().is_conv1d(*module)) weight.transpose();
  weight.recipe.format = fmt::format("mlx {}, {}-bit, group {}", mode.name, mode.bits, mode.group);
  Parameter& scale_grid = weight.set_scales(scales, {1, mode.group});
  if (mode.name == "nvfp4") scale_grid.dtype = DType::F8_E4M3;
  if (biases) weight.recipe.add_grid(Role::bias, *biases);
}

/// Real parameters are called `scales` too, so a sibling must agree.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  if (last_component(tensor.name) != "scales") return std::nullopt;
  const std::string module(module_of(tensor.name));
  return scope.weights.find(module + "biases") ? std::optional(module + "weight") : std::nullopt;
}

/// mlx-lm's rules are for the ends of names, and only for weights.
std::optional<RuleMatch> match_ending(const Rules& rules, std::string_view name) {
  if (!name.ends_with(".weight")) return std::nullopt;
  for (const Rule& rule : rules) {
    const size_t length =
        rule.stored.size() +
        std::string_view(rule.form == Rule::Form::parameter ? "" : ".weight").size();
    if (name.size() <= length || name[name.size() - length - 1] != '.') continue;
    if (auto match = match_rule(rules, name.substr(name.size() - length),
                                name.substr(0, name.size() - length)))
      return match;
  }
  return std::nullopt;
}

void rearrange(const Description& about, Recognition& found) {
  const Rules* rules = about.architecture.mlx;
  if (!rules || rules->empty()) return;
  const auto is_stacked = [](std::string_view name) {
    return contains_any(name, {".switch_mlp.", ".switch_glu."});
  };

  // Selection goes by dense names, and must not hide a fault in what they are made from.
  for (Finding& finding : found.findings) {
    std::string& name = finding.location.tensor;
    if (is_stacked(name) || match_ending(*rules, name)) name.clear();
  }

  Rearranger rearranger;
  std::ranges::move(found.borrowed, std::back_inserter(found.tensors));
  found.borrowed.clear();
  for (OutputTensor& tensor : std::exchange(found.tensors, {})) {
    if (const auto match = match_ending(*rules, tensor.name)) {
      rearranger.add(tensor, *match);
      continue;
    }
    if (is_stacked(tensor.name) && about.weights.owns(tensor.first_codes())) {
      found.findings.push_back(make_finding(
          Code::foreign_names, {tensor.location().file},
          "{}: the dense model has no place for it; --allow foreign-names keeps the stored names",
          quote(tensor.name)));
    }
    rearranger.tensors.push_back(std::move(tensor));
  }
  rearranger.finish();

  // A tensor belongs to the shard of its first codes.
  for (OutputTensor& tensor : rearranger.tensors)
    (about.weights.owns(tensor.first_codes()) ? found.tensors : found.borrowed)
        .push_back(std::move(tensor));

  // A half that cannot be decoded has been reported as such, and is not missing.
  for (const auto& [finding, codes, missing] : rearranger.faults) {
    if (about.weights.owns(*codes) && (missing.empty() || !about.weights.find(missing)))
      found.findings.push_back(finding);
  }
}

std::string_view why_foreign(const Description& about) {
  if (about.architecture.mlx) return {};
  return "MLX renames or alters the tensors of many architectures, and what it does to this one is "
         "not known";
}

}  // namespace

Family family() {
  return {
      .name = "MLX",
      .summary = "affine, mxfp4, nvfp4 and mxfp8",
      .keys = {.read = {"mode"}, .refused = {"global_scale"}},
      .recognize = recognize,
      .owner_of = owner_of,
      .rearrange = rearrange,
      .why_foreign = why_foreign,
  };
}

}  // namespace unquant::mlx
