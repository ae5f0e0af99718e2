// The `quantize` command.
#pragma once

#include "commands/quantize/options.h"
#include "kernels/encode/kernels.h"
#include "output/delivery.h"

namespace unquant {

struct QuantizeOptions : ConvertOptions {
  Path reference;
  ScaleMode scales = ScaleMode::automatic;
};

struct QuantizeReport : DeliveryReport {
  struct Weight {
    std::string name;
    std::string format;
    encode::Tally tally;
  };

  std::map<std::string, Tally> encoded;  ///< By format.
  Tally dense;
  Tally copied;  ///< From the reference.

  /// Those of the quantized weights that this run has encoded, and their sum.
  std::vector<Weight> weights;
  encode::Tally total;
  u64 weights_total = 0;  ///< In the whole output.
};

/// Fills `report` as far as it gets, even if it then throws `Error`.
void quantize(const QuantizeOptions& options, Findings& findings, Progress& progress,
              QuantizeReport& report);

}  // namespace unquant
