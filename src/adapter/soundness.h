// Whether peft would load all of an adapter as it was trained. This needs no base.
#pragma once

#include "base/finding.h"
#include "base/json.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// `config` is the adapter's, and `file` its path. Any kind of adapter may pass, not only a LoRA.
void check_adapter(std::span<const OutputTensor> tensors, const Json& config,
                   const std::string& file, Findings& findings);

}  // namespace unquant
