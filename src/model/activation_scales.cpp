#include "model/activation_scales.h"

#include <array>
#include <cfloat>

#include "base/text.h"
#include "formats/descriptors.h"

namespace unquant {
namespace {

constexpr std::array<std::string_view, 6> activation_scale_names{
    "input_scale", "input_global_scale", "activation_scale",
    "scale_input", "qscale_act",         "input_amax"};

/// A scale must be a positive normal float, since kernels divide by it and flush subnormals.
bool is_bad_scale(float value) { return !(value >= FLT_MIN && value <= FLT_MAX); }

}  // namespace

std::optional<std::string_view> layer_of_activation_scale(std::string_view name) {
  for (const std::string_view ending : activation_scale_names) {
    if (!name.ends_with(ending) || name.size() == ending.size()) continue;
    const size_t separator = name.size() - ending.size() - 1;
    if (name[separator] == '.' || name[separator] == '_') return name.substr(0, separator);
  }
  return std::nullopt;
}

void check_activation_scales(const WeightSet& weights, std::span<const StoredTensor* const> tensors,
                             Findings& findings) {
  prefetch(weights, [](const StoredTensor& tensor) {
    return layer_of_activation_scale(tensor.name) ? first_piece_bytes : 0;
  });
  for (const StoredTensor* tensor : tensors) {
    if (!layer_of_activation_scale(tensor->name) ||
        !(is_dense_float(tensor->dtype) || is_fp8(tensor->dtype)))
      continue;
    if (const auto bad = find_value(*tensor, is_bad_scale)) {
      findings.add(Code::bad_activation_scale, tensor->location(),
                   "{} holds {}, and servers divide by it; calibrate again with data that reaches "
                   "this layer",
                   quote(tensor->name), *bad);
    }
  }
}

}  // namespace unquant
