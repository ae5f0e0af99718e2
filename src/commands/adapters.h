// What a merge has to read before it can be planned.
#pragma once

#include "adapter/adapter.h"
#include "output/plan.h"

namespace unquant {

/// Opens the adapters of `options`, and reads them through once. A value that is not finite is
/// then refused before anything is written, and their checksums cover their values.
std::vector<Adapter> open_adapters(const ConvertOptions& options, Checkpoint& base,
                                   Findings& findings);

/// For two tensors of floats of one shape. It stops at the first difference.
bool have_same_values(const OutputTensor& a, const OutputTensor& b, const Resources& resources);

}  // namespace unquant
