// Making tensors from other tensors. These only edit lists of segments: no value is read or held.
#pragma once

#include "tensor/output_tensor.h"

namespace unquant {

/// The range of a one-segment tensor that starts at unit `first` and fills `shape`.
OutputTensor slice_of(OutputTensor tensor, u64 first, Shape shape);

/// A whole one-segment tensor of floats, with its last two axes swapped.
OutputTensor transpose(OutputTensor tensor);

/// The tensors' values one after another, which joins rows or stacks matrices.
OutputTensor concatenate(std::vector<OutputTensor> tensors, std::string name, Shape shape);

/// One-segment tensors of one size, which take turns to give `run` values each. With a run of a
/// whole row they stand side by side, and with a run of 1 their columns alternate.
OutputTensor interleave(std::vector<OutputTensor> tensors, u64 run, std::string name, Shape shape);

}  // namespace unquant
