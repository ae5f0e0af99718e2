// An adapter that was trained with a head which its base lacks: a classifier, or a reward model's.
#pragma once

#include "adapter/adapter.h"
#include "model/model.h"

namespace unquant {

/// If the adapter has such a head, makes the set a model of the class that was trained: its schema,
/// its config and its list of tensors. Returns whether it did.
bool fit_new_head(const Adapter& adapter, ModelSet& set, ModelLoader& loader, SideFiles& files);

}  // namespace unquant
