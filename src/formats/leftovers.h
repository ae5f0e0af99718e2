// Judging a stored tensor that no weight has claimed, by what the families know of its name.
#pragma once

#include "formats/weight.h"

namespace unquant {

/// If `tensor` only makes sense as part of a quantized weight: the dense name of that weight.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor);

/// Whether it is of no use once the weights are dense.
bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor);

/// Whether a part whose weight does not use it can be dropped with no change to the model.
bool is_idle_part(const Scope& scope, const StoredTensor& part, const std::string& owner);

/// Whether the codes of `weight` are in a shard that is known but not at hand.
bool is_in_lost_shard(const Scope& scope, const std::string& weight);

}  // namespace unquant
