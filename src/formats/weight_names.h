// Conventions in naming a weight's parts that several formats share.
#pragma once

#include "formats/weight.h"

namespace unquant {

/// The names that go with codes called STEM or STEM_packed. The other parts are STEM + "_scale"
/// and so on.
struct PartNames {
  std::string_view stem;
  std::string_view dense;                  ///< The stem, but stacked experts have no ".weight".
  std::optional<std::string_view> module;  ///< If the stem is MODULE.weight.
  bool packed = false;
  bool stacked_experts = false;
};

PartNames part_names(const StoredTensor& codes);

/// Whether `name` is that of a tensor that holds all of a layer's experts.
bool is_expert_stack(std::string_view name);

/// Begins `weight` under its dense name, and warns if the model wants its experts the other way
/// round.
void begin_named(Weight& weight, const PartNames& names);

/// A huge table may be split into M.shard_0, M.shard_1 and so on, which share the one-value scale
/// M + `ending`. Takes that scale, if `module` is such a piece and there is one.
const StoredTensor* take_table_scale(Weight& weight, std::string_view module,
                                     std::string_view ending);

}  // namespace unquant
