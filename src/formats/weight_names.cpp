#include "formats/weight_names.h"

namespace unquant {

bool is_expert_stack(std::string_view name) {
  return module_of(name).ends_with("experts.") &&
         is_one_of(last_component(name),
                   {"gate_up_proj", "up_proj", "down_proj", "w13_weight", "w2_weight"});
}

PartNames part_names(const StoredTensor& codes) {
  constexpr std::string_view packed = "_packed";
  constexpr std::string_view weight = ".weight";
  const auto without = [](std::string_view name, std::string_view end) {
    return name.substr(0, name.size() - end.size());
  };
  const std::string_view name = codes.name;
  const std::string_view stem = name.ends_with(packed) ? without(name, packed) : name;
  const auto module = stem.ends_with(weight) ? std::optional(without(stem, weight)) : std::nullopt;
  if (stem == name) return {name, name, module};
  const bool stacked = codes.rank() == 3 && is_expert_stack(module.value_or(stem));
  if (!module && !stacked) return {name, name, std::nullopt};
  return {stem, stacked ? module.value_or(stem) : stem, module, true, stacked};
}

void begin_named(Weight& weight, const PartNames& names) {
  weight.begin(names.dense);
  if (names.stacked_experts &&
      weight.about().has_model_type(
          {"gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text"})) {
    weight.report(Code::foreign_names,
                  "it is stacked [experts, out, in], and the dense model wants [experts, in, out]; "
                  "--allow foreign-names decodes it as it is, for you to transpose");
  }
}

const StoredTensor* take_table_scale(Weight& weight, std::string_view module,
                                     std::string_view ending) {
  constexpr std::string_view piece = "shard_";
  const std::string_view last = last_component(module);
  if (!last.starts_with(piece) || !is_digits(last.substr(piece.size()))) return nullptr;
  const std::string name = std::string(module_of(module)).append(ending);
  const StoredTensor* scale = weight.scope().weights.find(name);
  if (!scale && !weight.is_lost(name)) return nullptr;
  if (!weight.begun()) weight.begin(weight.codes().name);
  if (!scale) weight.require(name);
  weight.share(*scale);
  if (scale->elements() != 1) {
    weight.refuse(Code::scale_shape, "the pieces of a table can share only one value, but {} is {}",
                  quote(name), scale->type_text());
  }
  return scale;
}

}  // namespace unquant
