// One worker's way to DENSE's values, arranged as a weight of REF has them.
#pragma once

#include "commands/quantize/slab.h"
#include "commands/quantize/weight.h"
#include "engine/engine.h"

namespace unquant::encode {

class DenseReader {
 public:
  /// `zero_scales` counts those that a quantized DENSE has, where `policy` allows them.
  DenseReader(const Engine& engine, const Policy& policy, u64& zero_scales, bool may_map)
      : reader_(engine.make_reader()),
        policy_(policy),
        zero_scales_(zero_scales),
        may_map_(may_map) {}

  /// `units` of a view. Throws `Error` if a finite value overflows its type. Returns false if
  /// it met NaN or infinity, which it does not look for in a view that is copied verbatim.
  bool read(const View& view, Interval units, u8* out);

  /// A rectangle of one of a weight's matrices, in dense orientation. Valid until the next call.
  Slab read(const Weight& weight, u64 matrix, const Rect& rect);

 private:
  /// `units` count the elements of the weight's recipe.
  void read_units(const Weight& weight, Interval units, u8* out);

  /// `units` count those of one segment.
  void read_source(const Source& source, DType dtype, Interval units, u8* out);

  RowReader reader_;
  const Policy& policy_;
  u64& zero_scales_;
  bool may_map_;
  Buffer slab_;
  Buffer whole_rows_;
  Buffer woven_;
};

/// The farthest storage that a tensor is read from.
Medium medium_of(const OutputTensor& tensor);

}  // namespace unquant::encode
