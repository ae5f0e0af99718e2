// EXL2: groups of inputs at different widths, in a permuted order, stored transposed.
//
//   P.q_weight      I32 [R, Np]     a stream down each column; Np is N padded to a multiple of 32
//   P.q_groups      I16 [2G]        for each group: its bits b, and its first row of q_weight
//   P.q_scale       I32 [G, Np/8]   4-bit codes c, a stream along each row
//   P.q_scale_max   F16 [G]
//   P.q_invperm     I32 [K]         the packed position of each input
//
//   W[n,k] = (q - 2^(b-1)) * f16((c + 1)^2 * f16(q_scale_max[g] / 256))
//
// Defined by turboderp-org/exllamav2, exllamav2_ext/cuda/q_matrix.cu.
#include <algorithm>

#include "formats/weight.h"
#include "tensor/output_tensor.h"

namespace unquant::exl2 {
namespace {

/// Outputs are padded to a multiple of 32, and only the config knows how many are real.
u64 true_outputs(const Weight& weight, std::string_view module, u64 padded) {
  const Config& config = weight.about().config;
  const auto size = [&](std::string_view key) {
    return config.model_setting(key).count().value_or(0);
  };
  const u64 heads = size("num_attention_heads");
  const u64 head_size =
      size("head_dim") > 0 ? size("head_dim") : size("hidden_size") / std::max<u64>(heads, 1);
  const u64 kv_heads = size("num_key_value_heads") > 0 ? size("num_key_value_heads") : heads;

  // A wrapper's own vocab_size can be stale, and experts have a width of their own.
  const std::string_view name = last_component(module);
  std::vector<u64> candidates;
  if (name == "lm_head") {
    const StoredTensor* embedding =
        weight.scope().weights.find(fmt::format("{}model.embed_tokens.weight", module_of(module)));
    candidates = {config.model["text_config"]["vocab_size"].count().value_or(0), size("vocab_size"),
                  embedding && embedding->rank() == 2 ? embedding->shape[0] : 0};
  }
  if (name == "q_proj") candidates = {heads * head_size};
  if (name == "k_proj" || name == "v_proj") candidates = {kv_heads * head_size};
  if (is_one_of(name, {"o_proj", "down_proj", "w2", "c_proj"})) candidates = {size("hidden_size")};
  if (is_one_of(name, {"up_proj", "gate_proj", "w1", "w3", "c_fc"}))
    candidates = {contains(module, ".experts.") ? size("moe_intermediate_size") : 0,
                  size("intermediate_size")};
  const auto fitting =
      std::ranges::find(candidates, padded, [](u64 outputs) { return round_up(outputs, 32); });
  if (fitting != candidates.end()) return *fitting;

  // A head may be padded further. A config alone can be stale, so the embedding must not disagree.
  if (name != "lm_head") return padded;
  const u64 stated = candidates[0] > 0 ? candidates[0] : candidates[1];
  const bool agreed = stated > 0 && (candidates[2] == 0 || candidates[2] == stated);
  return agreed ? std::min(stated, padded) : padded;
}

void trim_bias(Weight& weight, std::string_view module, u64 padded, u64 outputs) {
  const StoredTensor* bias = weight.peek(module, ".bias");
  if (outputs == padded || !bias || bias->shape != Shape{padded} || !is_dense_float(bias->dtype))
    return;
  weight.repair(slice_of(OutputTensor(*bias), 0, {outputs}));
}

/// Whether the set is EXL2. Older files have no config that says so, so tensor names count too.
struct SetIsExl2 {
  bool value;

  explicit SetIsExl2(const Description& about)
      : value(about.method == "exl2" ||
              std::ranges::any_of(about.weights.tensors, [](const auto* tensor) {
                return tensor->name.ends_with(".q_weight");
              })) {}
};

bool is_head_norm(const StoredTensor& tensor) {
  return tensor.rank() == 2 && ends_with_any(tensor.name, {".q_norm.weight", ".k_norm.weight"});
}

/// The converter repeats the one row of q_norm and k_norm for each head. This keeps a single row.
void repair_head_norm(Weight& weight) {
  const StoredTensor& norm = weight.codes();
  weight.begin(norm.name);
  const std::string rows = norm.bytes <= MiB ? norm.file->read_text(norm.offset, norm.bytes) : "";
  const size_t row = rows.empty() ? 0 : rows.size() / norm.shape[0];
  // Rows are all equal if shifting by one row changes nothing.
  if (rows.empty() || rows.compare(row, rows.size(), rows, 0, rows.size() - row) != 0)
    weight.refuse(Code::bad_layout,
                  "the model has one norm for all heads, but the rows of this {} differ",
                  norm.type_text());
  weight.shape = {norm.shape[1]};
  weight.recipe = plain_recipe(norm);
  weight.recipe.columns = norm.shape[1];
}

/// Undoes what the converter does to dense tensors.
void repair_dense(Weight& weight) {
  const StoredTensor& tensor = weight.codes();
  if (tensor.rank() != 2) return;
  const bool is_norm = is_head_norm(tensor);
  const bool is_projector = tensor.name.ends_with(".mm_input_projection.weight");
  const Description& about = weight.about();
  if ((!is_norm && !is_projector) || !about.derived<SetIsExl2>().value) return;
  if (is_norm && about.has(&Architecture::exl2_repeats_head_norms)) return repair_head_norm(weight);
  if (!is_projector || !about.has(&Architecture::exl2_renames_projector)) return;
  weight.begin(*weight.module(".weight"), "_weight");
  weight.shape = tensor.shape;
  weight.recipe = plain_recipe(tensor);
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (is_dense_float(codes.dtype)) return repair_dense(weight);
  if (codes.dtype != DType::I32) return;
  const auto module = weight.module(".q_weight");
  if (!module) return;
  weight.begin(*module, ".weight");
  weight.drop(weight.peek(*module, ".q_perm"));
  const StoredTensor& widths = weight.require(*module, ".q_groups");
  const StoredTensor& scales = weight.require(*module, ".q_scale");
  const StoredTensor& steps = weight.require(*module, ".q_scale_max");
  const StoredTensor& order = weight.require(*module, ".q_invperm");
  const u64 groups = steps.elements();
  const u64 inputs = order.elements();
  if (codes.rank() != 2 || codes.bytes == 0 || codes.shape[1] % 8 != 0 || groups == 0 ||
      inputs == 0 || inputs > 16 * codes.shape[0] || inputs > UINT32_MAX) {
    weight.refuse(Code::bad_layout, "q_weight {} is no EXL2 matrix of {} inputs in {} groups",
                  codes.type_text(), inputs, groups);
  }
  const u64 padded = codes.shape[1];
  weight.expect(widths, is_dtype<DType::I16>, {2 * groups});
  weight.expect(scales, is_dtype<DType::I32>, {groups, padded / 8});
  weight.expect(steps, is_dtype<DType::F16>, {groups});
  weight.expect(order, is_integer, {inputs});

  const u64 outputs = true_outputs(weight, *module, padded);
  // The true widths are in q_groups. Their average serves to estimate memory.
  const auto average_bits =
      static_cast<u32>(std::min<u64>(ceil_div(32 * codes.shape[0], inputs), 8));
  weight.set_rows({Element::integer, Packing::down_columns, average_bits}, {inputs, outputs});
  weight.transpose();
  weight.prefers_f16 = true;
  Recipe& recipe = weight.recipe;
  recipe.format = "exl2";
  recipe.pitch = 4 * padded;
  Parameter& grid = weight.set_scales(scales, {ceil_div(inputs, groups), 1});
  grid.rows = groups;
  grid.layout = Layout::packed_rows;
  grid.coding = {Element::integer, Packing::stream, 4, -1};
  recipe.add_vector(Role::group_step, steps);
  recipe.add_vector(Role::group_widths, widths).dtype = DType::U16;  // As exllamav2 reads them.
  recipe.add_vector(Role::row_order, order);
  trim_bias(weight, *module, padded, outputs);
}

/// Only an I32 `q_scale` is EXL2's: attention layers may have a float one for activations.
std::optional<std::string> owner_of(const Scope& /*scope*/, const StoredTensor& tensor) {
  if (tensor.dtype != DType::I32 || last_component(tensor.name) != "q_scale") return std::nullopt;
  return weight_beside(tensor.name);
}

std::string_view why_foreign(const Description& about) {
  return about.architecture.exl2_renames ? "EXL2 renames or splits this architecture's layers" : "";
}

u64 bytes_inspected(const Description& /*about*/, const StoredTensor& tensor) {
  return is_head_norm(tensor) ? 64 * KiB : 0;
}

}  // namespace

Family family() {
  return {
      .name = "EXL2",
      .summary = "2 to 8 bits, mixed",
      .methods = {"exl2"},
      .keys = {.harmless = {"head_bits", "calibration"}},
      .codes = {"q_weight"},
      .parts = {"q_invperm", "q_groups", "q_scale_max"},
      .self_describing = true,
      .bytes_inspected = bytes_inspected,
      .recognize = recognize,
      .owner_of = owner_of,
      .why_foreign = why_foreign,
  };
}

}  // namespace unquant::exl2
