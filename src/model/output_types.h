// Which type each dense tensor gets.
#pragma once

#include <optional>

#include "model/model.h"

namespace unquant {

struct TypeOptions {
  std::optional<DType> dtype;  ///< Nothing stands for `auto`.
  bool cast_all = false;
  std::vector<std::string> keep;
};

class OutputTypes {
 public:
  explicit OutputTypes(const TypeOptions& options) : options_(options), keep_(options.keep) {}

  /// The type of the set's decoded tensors.
  DType decoded_type(const ModelSet& set) const;

  /// One type for each of the set's tensors.
  std::vector<DType> of(const ModelSet& set);

  void report_unused(Findings& findings) const {
    keep_.report_unused("--keep", Code::unused_glob, findings);
  }

 private:
  const TypeOptions& options_;
  Globs keep_;
};

inline u64 dense_bytes(const OutputTensor& tensor, DType dtype) {
  return tensor.units() * dtype_width(dtype);
}

}  // namespace unquant
