#include "model/output_types.h"

namespace unquant {

DType OutputTypes::decoded_type(const ModelSet& set) const {
  if (options_.dtype) return *options_.dtype;
  return set.prefers_f16 || set.weights->config.dtype() == DType::F16 ? DType::F16 : DType::BF16;
}

std::vector<DType> OutputTypes::of(const ModelSet& set) {
  const DType decoded = decoded_type(set);
  std::vector<DType> types;
  types.reserve(set.tensors.size());
  for (const OutputTensor& tensor : set.tensors) {
    const DType stored = tensor.stored_dtype();
    // Beside quantized weights, F32 is a publisher's choice: narrowing a router bias changes the
    // model.
    const bool wanted =
        options_.cast_all || (options_.dtype && !(stored == DType::F32 && set.quantized));
    const bool kept = !tensor.quantized() && !keep_.empty() &&
                      keep_.match(tensor.name, set.weights->qualified(tensor.name));
    const bool cast = wanted && !kept && is_dense_float(stored);
    types.push_back(cast || tensor.quantized() ? decoded : stored);
  }
  return types;
}

}  // namespace unquant
