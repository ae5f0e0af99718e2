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

using Projections = std::array<std::string_view, 3>;

constexpr Projections stacked_names{"gate_proj", "up_proj", "down_proj"};

/// What mlx-lm has done to the tensors of some architectures. It has kept all the others.
struct Architecture {
  Names model_types;
  Projections experts{};  ///< The dense model's names for `stacked_names`, if it has experts.
  bool split_kv_b = false;
};

const Architecture* find_architecture(const Description& about) {
  static const std::vector<Architecture> table{
      {{"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "smollm3",
        "glm4", "granite", "olmo2", "olmo3", "cohere", "cohere2", "starcoder2"}},
      {{"qwen2_moe", "qwen3_moe"}, stacked_names},
      {{"mixtral"}, {"w1", "w3", "w2"}},
      {{"deepseek_v3"}, stacked_names, true},
  };
  const auto found = std::ranges::find_if(
      table, [&](const Architecture& row) { return is_among(about.model_type, row.model_types); });
  return found == table.end() ? nullptr : &*found;
}

/// Undoes what an `Architecture` describes.
class Rearranger {
 public:
  Rearranger(const Architecture& architecture, const Description& about, Recognition& found)
      : architecture_(architecture), about_(about), found_(found) {}

  void run() {
    // Selection goes by dense names, and must not hide a fault in what they are made from.
    for (Finding& finding : found_.findings) {
      std::string& name = finding.location.tensor;
      if (is_stack(name) || attention_of(name)) name.clear();
    }
    std::vector<OutputTensor> stored = std::exchange(found_.tensors, {});
    std::ranges::move(found_.borrowed, std::back_inserter(stored));
    found_.borrowed.clear();
    std::map<std::string, Halves> attentions;
    for (OutputTensor& tensor : stored) {
      if (const auto attention = attention_of(tensor.name)) {
        Halves& halves = attentions[*attention];
        (tensor.name.ends_with(keys_name) ? halves.keys : halves.values) = &tensor;
      } else if (is_stack(tensor.name)) {
        unstack(tensor);
      } else {
        put(std::move(tensor));
      }
    }
    for (const auto& [attention, halves] : attentions) join_heads(attention, halves);
  }

 private:
  static constexpr std::string_view stack_module = ".switch_mlp.";
  static constexpr std::string_view keys_name = "embed_q.weight";
  static constexpr std::string_view values_name = "unembed_out.weight";

  // Far more experts or heads than any model has. Each takes a copy of the recipe.
  static constexpr u64 most_matrices = 16'384;

  struct Halves {
    const OutputTensor* keys = nullptr;
    const OutputTensor* values = nullptr;
  };

  bool is_stack(std::string_view name) const {
    return !architecture_.experts.front().empty() && contains(name, stack_module);
  }

  std::optional<std::string> attention_of(std::string_view name) const {
    if (!architecture_.split_kv_b) return std::nullopt;
    auto attention = strip_suffix(name, name.ends_with(keys_name) ? keys_name : values_name);
    return attention && attention->ends_with('.') ? attention : std::nullopt;
  }

  /// A tensor belongs to the shard of its first codes.
  void put(OutputTensor tensor) {
    const bool own = about_.weights.owns(tensor.first_codes());
    (own ? found_.tensors : found_.borrowed).push_back(std::move(tensor));
  }

  /// Leaves `tensor` under its stored name.
  void refuse(const OutputTensor& tensor, Code code, std::string_view reason) {
    if (about_.weights.owns(tensor.first_codes()))
      found_.findings.push_back(
          make_finding(code, {tensor.location().file}, "{}: {}", quote(tensor.name), reason));
    put(tensor);
  }

  static bool is_stack_of_matrices(const OutputTensor& tensor) {
    const DType type = tensor.stored_dtype();
    return tensor.shape.size() == 3 && tensor.units() > 0 && tensor.shape[0] <= most_matrices &&
           (tensor.quantized() || (is_dense_float(type) && type != DType::F64));
  }

  static OutputTensor matrix_of(const OutputTensor& stack, u64 index) {
    return slice_of(stack, index * stack.shape[1] * stack.shape[2],
                    {stack.shape[1], stack.shape[2]});
  }

  void unstack(const OutputTensor& stack) {
    const size_t block_end = stack.name.find(stack_module);
    const auto projection =
        strip_suffix(stack.name.substr(block_end + stack_module.size()), ".weight");
    const auto* known = std::ranges::find(stacked_names, projection.value_or(""));
    if (known == stacked_names.end()) {
      return refuse(
          stack, Code::foreign_names,
          "the dense model has no place for it; --allow foreign-names keeps the stored names");
    }
    if (!is_stack_of_matrices(stack)) {
      return refuse(stack, Code::bad_layout,
                    fmt::format("{} is no stack of experts", stack.first_codes().type_text()));
    }
    for (u64 number = 0; number < stack.shape[0]; ++number) {
      OutputTensor expert = matrix_of(stack, number);
      expert.name = fmt::format("{}.experts.{}.{}.weight", stack.name.substr(0, block_end), number,
                                architecture_.experts[known - stacked_names.begin()]);
      put(std::move(expert));
    }
  }

  void join_heads(const std::string& attention, const Halves& halves) {
    const auto [keys, values] = halves;
    if (!keys || !values) {
      const OutputTensor& half = keys ? *keys : *values;
      const std::string other = attention + std::string(keys ? values_name : keys_name);
      if (about_.weights.find(other)) return put(half);  // The other has been refused.
      return refuse(
          half, Code::missing_part,
          fmt::format("it is one half of kv_b_proj, and {} is missing; is a shard missing?",
                      quote(other)));
    }
    if (!is_stack_of_matrices(*keys) || !is_stack_of_matrices(*values) ||
        keys->shape[0] != values->shape[0] || keys->shape[1] != values->shape[2]) {
      put(*values);
      return refuse(
          *keys, Code::bad_layout,
          fmt::format("it is {} and {} is {}, which do not make one kv_b_proj",
                      shape_text(keys->shape), quote(values->name), shape_text(values->shape)));
    }
    const OutputTensor turned = transpose(*keys);
    const u64 heads = turned.shape[0];
    std::vector<OutputTensor> pieces;
    for (u64 head = 0; head < heads; ++head) {
      pieces.push_back(matrix_of(turned, head));
      pieces.push_back(matrix_of(*values, head));
    }
    put(concatenate(std::move(pieces), attention + "kv_b_proj.weight",
                    {heads * (turned.shape[1] + values->shape[1]), turned.shape[2]}));
  }

  const Architecture& architecture_;
  const Description& about_;
  Recognition& found_;
};

void rearrange(const Description& about, Recognition& found) {
  if (const Architecture* architecture = find_architecture(about))
    Rearranger(*architecture, about, found).run();
}

std::string_view why_foreign(const Description& about) {
  if (find_architecture(about)) return {};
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
