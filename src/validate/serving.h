// What would go wrong for those who load a quantized checkpoint as it is. None of it affects the
// dense weights, so only `validate` looks.
#pragma once

#include "model/model.h"

namespace unquant {

/// Holds the config and the index against the tensors. Reads no data.
void check_serving(const ModelSet& set, Findings& findings);

/// Reads the activation scales.
void scan_activation_scales(const ModelSet& set, Findings& findings);

}  // namespace unquant
