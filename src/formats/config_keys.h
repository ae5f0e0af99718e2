// Checking every key of a quantization config against the keys that the families know.
//
// A key that we do not know may change what the codes mean, and then ignoring it gives wrong
// weights with no sign of trouble. So the families list every key that they know of as read,
// harmless or refused. Producers borrow each other's keys, so the lists count as one vocabulary,
// under every method and at every depth. Any other key is reported, and stops a conversion if its
// name speaks of the layout or the values of weights.
#pragma once

#include "formats/description.h"

namespace unquant {

struct KeyReview {
  std::vector<Finding> refused;
  std::vector<Finding> unknown;
};

/// Finds refused and unknown keys, except one that the message `already_said` names with its value.
KeyReview review_keys(const Description& about, std::string_view already_said);

/// Whether a key's name speaks of rotating, reordering or packing.
bool implies_layout(std::string_view key);

/// Whether a key's name suggests anything else that changes weight values, such as their scales.
bool implies_values(std::string_view key);

}  // namespace unquant
