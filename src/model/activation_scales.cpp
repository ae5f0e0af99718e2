#include "model/activation_scales.h"

#include <algorithm>
#include <array>
#include <cfloat>

#include "base/text.h"
#include "formats/descriptors.h"
#include "tensor/grids.h"

namespace unquant {
namespace {

constexpr std::array<std::string_view, 6> activation_scale_names{
    "input_scale", "input_global_scale", "activation_scale",
    "scale_input", "qscale_act",         "input_amax"};

/// The first scale that is not a positive normal float: kernels divide by it, and flush subnormals.
std::optional<float> find_bad_scale(const StoredTensor& tensor) {
  std::optional<float> bad;
  std::vector<float> values;
  all_pieces(tensor, [&](std::span<const u8> piece) {
    values.resize(piece.size() / dtype_width(tensor.dtype));
    widen(tensor.dtype, piece.data(), values);
    const auto found = std::ranges::find_if(
        values, [](float value) { return !(value >= FLT_MIN && value <= FLT_MAX); });
    if (found != values.end()) bad = *found;
    return !bad;
  });
  return bad;
}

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
    if (const auto bad = find_bad_scale(*tensor)) {
      findings.add(Code::bad_activation_scale, tensor->location(),
                   "{} holds {}, and servers divide by it; calibrate again with data that reaches "
                   "this layer",
                   quote(tensor->name), *bad);
    }
  }
}

}  // namespace unquant
