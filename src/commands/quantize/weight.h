// One stored weight of REF, and where DENSE has its new values.
#pragma once

#include "checkpoint/weight_set.h"
#include "kernels/encode/alphabet.h"
#include "tensor/output_tensor.h"

namespace unquant::encode {

/// How a new scale follows from a, the largest magnitude of its group.
enum class Fit : u8 {
  none,            ///< There are no scales.
  ratio,           ///< a / top, rounded to the scale's type.
  power_covering,  ///< The smallest power of two p with a <= top * p.
  power_above,     ///< The smallest with a < `bound` * p.
  two_level,       ///< An E4M3 scale, under a global one.
};

/// How a quantized weight is written.
struct Scheme {
  Alphabet alphabet;
  Fit fit = Fit::none;
  float bound = 0;
};

/// Converting REF would put `segment` of the weight into a tensor, which DENSE has as `dense`.
/// Reading that backwards undoes whatever fused, turned or cut the experts.
struct Source {
  const Segment* segment;
  const OutputTensor* dense;
};

/// It may be dense in REF, and then has no scheme.
struct Weight {
  std::string name;  ///< Its dense name, or where that is shared with others, that of its codes.
  std::vector<Source> sources;
  DType dtype = DType::F32;  ///< In which DENSE's values are read.
  Scheme scheme{};
  const WeightSet* set = nullptr;  ///< Of REF.

  const Recipe& recipe() const { return sources.front().segment->recipe; }
  const Parameter* scales() const { return recipe().find(Role::scale); }

  /// Null unless the scheme has two levels.
  const Parameter* global_scale() const {
    const Parameter* multiplier = recipe().find(Role::scale_multiplier);
    return multiplier ? multiplier : recipe().find(Role::scale_divisor);
  }

  /// For a finding about its new values.
  Location dense_location() const { return sources.front().dense->location(); }
};

}  // namespace unquant::encode
