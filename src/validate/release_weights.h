// What only `validate --release` asks of a set's weights.
#pragma once

#include "model/model.h"

namespace unquant {

void check_release_weights(const ModelSet& set, Findings& findings);

}  // namespace unquant
