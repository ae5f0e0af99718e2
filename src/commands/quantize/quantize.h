// The `quantize` command.
#pragma once

#include "commands/convert.h"
#include "commands/quantize/choice.h"
#include "commands/quantize/contents.h"
#include "kernels/encode/kernels.h"
#include "tensor/encoding.h"

namespace unquant {

struct QuantizeOptions : ConvertOptions {
  Path reference;  ///< Empty if there is a `scheme`.
  ScaleMode scales = ScaleMode::automatic;
  const NamedScheme* scheme = nullptr;
  std::vector<std::string> kept{};  ///< Globs of the tensors that a scheme must leave dense.
};

struct QuantizeReport : ConvertReport {
  struct EncodedWeight {
    std::string name;
    std::string format;
    encode::Tally tally;
  };

  encode::ContentsSummary contents;
  std::vector<encode::DenseMatrix> dense_matrices;  ///< Those that a scheme has not chosen.
  std::vector<std::string> left_out;  ///< Tensors of the source that the output has no place for.
  bool compares = true;  ///< Whether the tallies compare the output with the reference's values.
  /// The source differs from the reference mostly by that one's rounding, which is no update to
  /// keep.
  bool update_is_rounding = false;
  bool had_importance_matrix = false;  ///< The reference was quantized with one.

  /// Those of the quantized weights that this run has encoded, and their sum.
  std::vector<EncodedWeight> weights;
  encode::Tally total;
  u64 weights_total = 0;  ///< In the whole output.
};

/// Fills `report` as far as it gets, even if it then throws `Error`.
void quantize(const QuantizeOptions& options, Findings& findings, Progress& progress,
              QuantizeReport& report);

}  // namespace unquant
