// Finding, for each tensor of a base model, the tensors of a fine-tune that hold its values.
//
// A trainer saves a model as it was in memory: behind wrappers, under the names that the loader
// gave it, and with its experts stacked. Names pair in rounds, from the strictest to the loosest,
// and only where one is left on each side:
//
//   1. They are equal.
//   2. The loader puts them in the same place, as the schema tells.
//   3. Those places are equal without the components that wrappers add.
//   4. They are equal also without the components that one class of a model has and another lacks.
#pragma once

#include "schema/schema.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// What the loader makes of a stored tensor.
struct LoadedName {
  LoadedName(const Schema* schema, std::string_view name);

  std::string_view stored;  ///< Without the wrappers in front that the schema has no place for.
  std::optional<Schema::Place> place;
  std::string whole;  ///< The tensor in memory.

  /// Whether the loader stacks, joins, cuts or otherwise rearranges it.
  bool is_converted = false;
  std::optional<u64> expert;
  size_t part = 0;  ///< Among those that are joined.

  /// Tells it from the other tensors that go into `whole`.
  std::string role() const;
};

struct Counterparts {
  struct Match {
    const OutputTensor* base;
    OutputTensor tensor;  ///< The fine-tune's values, under the base's name.
    size_t position;      ///< Of the first of the fine-tune's tensors that it is made from.
  };

  std::vector<Match> matches;
  std::vector<const OutputTensor*> only_in_tuned;
  std::vector<const OutputTensor*> only_in_base;
  std::vector<Finding> faults;  ///< About tensors that belong together, and cannot be made to fit.
};

/// `schema` may be null. A match of one tensor with one may have another shape than the base's.
Counterparts find_counterparts(std::span<const OutputTensor> tuned,
                               std::span<const OutputTensor* const> base, const Schema* schema);

}  // namespace unquant
