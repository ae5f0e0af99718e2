// Where a quantization did its damage, at a glance.
#pragma once

#include "commands/diff.h"

namespace unquant::cli {

/// A line for each kind of tensor, with its error over all layers and a bar for each layer. A
/// tensor's layer is the first number in its name, and its kind is that name without numbers. Where
/// `width` is too small, a bar stands for several layers.
std::string error_chart(std::span<const DiffReport::Compared> tensors, size_t width);

}  // namespace unquant::cli
