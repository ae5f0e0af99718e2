#include "architecture/names.h"

#include <algorithm>

#include "base/text.h"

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

std::string bare_name(std::string_view name) {
  std::string bare;
  for (const std::string_view component : split(name, '.')) {
    if (is_one_of(component, {"model", "language_model", "vision_model", "text_model",
                              "transformer", "backbone", "diffusion_model"}))
      continue;
    bare.append(component == "block_sparse_moe" ? "mlp" : component).append(".");
  }
  return bare;
}

std::string with_usual_projection(std::string_view name) {
  for (const auto& [from, to] : {std::pair("*.w1.*", "*.gate_proj.*"),
                                 {"*.w2.*", "*.down_proj.*"},
                                 {"*.w3.*", "*.up_proj.*"}}) {
    if (auto usual = replace_stars(name, from, to)) return std::move(*usual);
  }
  return std::string(name);
}

std::optional<ExpertName> parse_expert_name(std::string_view name) {
  for (auto split = split_at_number(name); split; split = split_at_next_number(name, *split)) {
    if (const auto expert = as_expert(*split)) return expert;
  }
  return std::nullopt;
}

}  // namespace unquant
