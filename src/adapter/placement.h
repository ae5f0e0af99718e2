// Where each low-rank pair of an adapter belongs in the base, and whether it fits there.
#pragma once

#include "adapter/adapter.h"
#include "adapter/base_names.h"

namespace unquant {

struct PlacedUpdate {
  BaseTensor* target;
  Update update;  ///< Of no use if the target has no tensor.
};

/// Reports every module that cannot be placed, and leaves it out.
std::vector<PlacedUpdate> place_modules(const Adapter& adapter, BaseNames& base,
                                        Findings& findings);

/// Whether the tensor's values are numbers that an adapter can change.
inline bool holds_floats(const OutputTensor& tensor) {
  return tensor.quantized() || is_dense_float(tensor.stored_dtype());
}

/// Runs `step`, and reports the fault that it throws, so that the next step can report its own.
void reporting_faults(Findings& findings, const auto& step) {
  try {
    step();
  } catch (const Error& error) {
    if (error.finding().code != Code::bad_adapter) throw;
    findings.add(error.finding());
  }
}

}  // namespace unquant
