// Which tensors the output has, and what each is made from. Nothing here reads a weight.
#pragma once

#include <deque>
#include <unordered_map>

#include "commands/quantize/options.h"
#include "commands/quantize/weight.h"
#include "output/builder.h"

namespace unquant::encode {

/// A stored tensor of a weight that gets new bytes.
struct Product {
  enum class Kind : u8 { codes, scales, global_scales };

  Kind kind;
  size_t weight;
};

/// One set of the output. One of its two sides may be null.
struct SetContents {
  const ModelSet* dense = nullptr;
  const ModelSet* reference = nullptr;
  ViewList views{};
  std::vector<u64> bundles{};  ///< As `PlanBuilder::add_set` takes them.

  Stem stem() const;
  Metadata metadata() const;
};

struct ContentsSummary {
  std::map<std::string, unquant::Tally> encoded;  ///< By format.
  unquant::Tally dense;
  unquant::Tally copied;  ///< From REF.
  u64 input_bytes = 0;
};

struct Contents {
  std::vector<SetContents> sets;
  std::deque<Weight> weights;
  std::deque<OutputTensor> stored;  ///< REF's tensors, as the views of `sets` point at them.

  /// By a view's tensor. Every other view gives its own bytes.
  std::unordered_map<const OutputTensor*, Product> products;
  ContentsSummary summary;

  std::vector<const OutputTensor*> copied_weights;  ///< Those of REF that DENSE lacks.
  const StoredTensor* calibrated =
      nullptr;  ///< One of the scales of activations that are copied, if any is.
};

/// Pairs the tensors by dense name. What is refused is reported, and left out.
Contents match_tensors(const Model& dense, const Model& reference, ScaleMode mode,
                       Findings& findings);

}  // namespace unquant::encode
