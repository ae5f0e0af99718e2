// A checkpoint that stays open, so that another program can ask for its tensors piece by piece.
#pragma once

#include "commands/convert.h"
#include "engine/reader.h"

namespace unquant {

/// The positions along one axis that are wanted: `count` of them, `step` apart.
struct AxisRange {
  u64 first;
  u64 count;
  u64 step;
};

/// Any number of threads may read at once.
class OpenModel {
 public:
  struct Tensor {
    std::string name;  ///< With its component in front, as reports give it.
    const OutputTensor* values;
    DType dtype;   ///< The type that `convert` would give it.
    bool is_slow;  ///< Even a small part may take long: it is far away, or an adapter is merged.
  };

  /// Reads the headers, and merges the adapters of `options`. It has no tensors if `findings` fail.
  OpenModel(const ConvertOptions& options, Findings& findings);

  const std::vector<Tensor>& tensors() const { return tensors_; }
  Metadata metadata() const;

  /// Puts a part of a tensor at `out`, row by row. There is a range within each axis, or none at
  /// all for the whole. `dtype` is the tensor's own, or for floats BF16, F16 or F32.
  void read(const OutputTensor& tensor, DType dtype, std::span<const AxisRange> axes,
            u8* out) const;

 private:
  /// Reads on the caller's thread, with buffers that an earlier read has left.
  void with_reader(const std::function<void(Reader&)>& use) const;

  Policy policy_;
  Resources resources_;
  std::unique_ptr<Model> model_;
  std::vector<Adapter> adapters_;
  std::vector<Tensor> tensors_;

  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Reader>> idle_readers_;
};

}  // namespace unquant
