// Whether a folder has the files that its loaders will ask for.
#pragma once

#include "model/model.h"

namespace unquant {

void check_release_files(const Model& model, Findings& findings);

}  // namespace unquant
