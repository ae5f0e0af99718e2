#include "model/expert_table.h"

#include <algorithm>

#include "base/text.h"
#include "model/numbered_name.h"

namespace unquant {
namespace {

std::optional<Projection> projection_named(std::string_view module) {
  if (is_one_of(module, {"gate_proj", "wgate", "linear_gate"})) return Projection::gate;
  if (module == "up_proj") return Projection::up;
  if (is_one_of(module, {"down_proj", "down_projs", "output_linear"})) return Projection::down;
  if (is_one_of(module, {"gate_up_projs", "input_linear"})) return Projection::gate_and_up;
  return std::nullopt;
}

/// Takes `ending` off `name`, if it is there.
bool take_ending(std::string_view& name, std::string_view ending) {
  if (!name.ends_with(ending)) return false;
  name.remove_suffix(ending.size());
  return true;
}

std::optional<ExpertName> as_expert(const NumberedName& name) {
  std::string_view block = name.before;
  std::string_view module = last_component(block);
  std::string_view leaf = name.after;
  if (take_ending(block, ".experts")) {
    take_ending(block, ".experts");
    module = leaf.substr(0, leaf.find('.'));
    leaf.remove_prefix(std::min(module.size() + 1, leaf.size()));
  } else {
    if (!projection_named(module) || module.size() == block.size()) return std::nullopt;
    block.remove_suffix(module.size() + 1);
    if (!module.ends_with("put_linear") && !take_ending(block, ".experts")) return std::nullopt;
  }
  const bool known = leaf == "weight" || leaf == "bias";
  return ExpertName{block, name.number, known ? projection_named(module) : std::nullopt,
                    leaf == "bias"};
}

}  // namespace

std::optional<ExpertName> parse_expert_name(std::string_view name) {
  for (auto split = split_at_number(name); split; split = split_at_next_number(name, *split)) {
    if (const auto expert = as_expert(*split)) return expert;
  }
  return std::nullopt;
}

namespace {

std::vector<ExpertLayout> make_expert_table() {
  using enum ExpertLayout::Form;
  const Names numbered{"w1.weight", "w3.weight", "w2.weight"};
  const Names fused{"experts.gate_up_proj", "experts.down_proj"};
  return {
      // On their own, these text models do not read the names that their whole models publish.
      {.model_types = {"minimax_m3_vl_text", "glm4v_moe_text"},
       .form = two_stacks,
       .names = fused,
       .only_alone = true},
      {.model_types = {"mixtral", "phimoe", "minimax", "minimax_m2", "minimax_m3_vl",
                       "kimi_linear"},
       .form = one_by_one,
       .names = numbered,
       .block = {".mlp", ".block_sparse_moe"},
       .member = {"router.weight", "gate.weight"}},
      {.model_types = {"lfm2_moe", "deepseek_v4", "mistral_large4"},
       .form = one_by_one,
       .names = numbered},
      {.model_types = {"granitemoe", "granitemoeshared", "granitemoehybrid"},
       .form = two_stacks,
       .names = {"input_linear.weight", "output_linear.weight"},
       .member = {"router.weight", "router.layer.weight"}},
      {.model_types = {"gemma4"}, .form = two_stacks, .names = fused, .block = {".moe", ""}},
      {.model_types = {"mistral4", "granitemoe_swa", "hy_v4", "hy_v4_vl", "lara_mini", "muse_spark",
                       "zaya", "diffusion_gemma", "inkling", "inkling_mm_model", "inkling2",
                       "inkling2_loop"},
       .form = two_stacks,
       .names = fused},
      {.model_types = {"step3p5"},
       .form = three_stacks,
       .names = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
       .block = {".mlp", ".moe"}},
      {.model_types = {"llama4"}, .form = two_stacks, .names = fused, .transposed = true},
      {.model_types = {"qwen3_vl_moe"},
       .form = two_stacks,
       .names = fused,
       .transposed = true,
       .oriented_by_shape = true},
      {.model_types = {"aria"},
       .form = two_stacks,
       .names = {"experts.fc1.weight", "experts.fc2.weight"},
       .transposed = true},
      {.model_types = {"openai_privacy_filter"},
       .form = two_stacks,
       .names = fused,
       .transposed = true,
       .biases = true},
      {.model_types = {"gpt_oss"},
       .form = two_stacks,
       .names = fused,
       .transposed = true,
       .biases = true,
       .alternating = true,
       .member = {"router.linear.", "router."}},
      {.model_types = {"ergo"}, .form = unknown},
      {.model_types = {"ernie4_5_vl_moe"},
       .form = unknown,
       .only_blocks = {".text_moe", ".vision_moe"}},
  };
}

}  // namespace

std::optional<ExpertName> ExpertLayout::parse(std::string_view name) const {
  const auto parsed = parse_expert_name(name);
  const auto ends_block = [&](std::string_view end) { return parsed->block.ends_with(end); };
  if (!parsed || only_blocks.empty() || std::ranges::any_of(only_blocks, ends_block)) return parsed;
  return std::nullopt;
}

bool ExpertLayout::is_split(std::string_view name) const {
  const auto parsed = parse(name);
  return parsed && (parsed->projection || form != Form::one_by_one);
}

const ExpertLayout* find_expert_layout(const Description& about) {
  static const std::vector<ExpertLayout> table = make_expert_table();
  for (const ExpertLayout& layout : table) {
    for (const std::string_view type : layout.model_types) {
      if (layout.only_alone ? about.model_type == type
                            : about.has_model_type({type, std::string(type) + "_text"}))
        return &layout;
    }
  }
  return nullptr;
}

}  // namespace unquant
