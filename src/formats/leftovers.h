// Judging the tensors that no quantized weight has claimed, and the names of the result.
#pragma once

#include "formats/description.h"

namespace unquant {

/// Activation and KV-cache scales, and markers: of no use once the weights are dense.
bool is_run_time_extra(const StoredTensor& tensor, const WeightSet& weights,
                       const Description& description);

/// If `tensor` only makes sense as part of a quantized weight: the dense name of that weight.
std::optional<std::string> owner_of_part(const StoredTensor& tensor, const WeightSet& weights,
                                         const Description& description);

/// Why a dense model class would not load `name`, decoded from `format`; else empty.
std::string_view why_foreign(std::string_view name, std::string_view format,
                             const Description& description);

}  // namespace unquant
