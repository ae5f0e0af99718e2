// validate --against
#pragma once

#include "model/model.h"

namespace unquant {

/// Opens the reference. Only what would keep it from converting is passed on to `findings`.
std::unique_ptr<Model> open_reference(const Path& path, ModelLoader& loader, Findings& findings);

/// Compares dense names and shapes.
void check_against(const Model& model, const Model& reference, Findings& findings);

}  // namespace unquant
