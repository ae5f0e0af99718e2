// What torch.compile, DDP, FSDP and their like put into the names of a model that is saved through
// them.
#pragma once

#include <span>
#include <vector>

#include "model/renaming.h"
#include "tensor/output_tensor.h"

namespace unquant {

struct Wrapping {
  std::vector<RenameRule> rules;  ///< They take the wrappers out. Empty if there are none.
  Location example;
};

Wrapping find_wrapping(std::span<const OutputTensor> tensors);

/// Whether a component of a name is one that only a wrapper adds.
bool is_wrapper_name(std::string_view component);

}  // namespace unquant
