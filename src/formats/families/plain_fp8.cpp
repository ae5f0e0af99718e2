// FP8 with no scale: the codes are the values.
//
//   X   any FP8 type, any shape
//
// Diffusion models are really published so. But the same tensor is also what is left of a scaled
// weight whose scale is lost or oddly named, and casting that gives wrong values without a sign of
// trouble. So each matrix is held against the evidence that it should have a scale.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "formats/schemes.h"
#include "formats/weight.h"

namespace unquant::plain_fp8 {
namespace {

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (!is_fp8(codes.dtype)) return;
  weight.begin(codes.name);
  weight.shape = codes.shape;
  weight.recipe = plain_recipe(codes);
  weight.recipe.format =
      fmt::format("fp8 {}, no scale", lowercase(dtype_name(codes.dtype).substr(3)));
}

/// The unclaimed tensors of one module that have "scale" in their names, one of each shape.
class Suspects {
 public:
  void add(const StoredTensor& tensor) {
    by_size_.try_emplace({tensor.elements(), tensor.shape}, &tensor);
  }

  /// Finds a tensor with one value, one for each row, or a grid no finer than the weight.
  const StoredTensor* find_scale(const Shape& weight) const {
    const auto single = by_size_.lower_bound({1, {}});
    if (single != by_size_.end() && single->first.first == 1) return single->second;
    const auto rows = by_size_.find({weight.front(), {weight.front()}});
    if (rows != by_size_.end()) return rows->second;
    const u64 elements = element_count(weight);
    size_t tried = 0;
    for (const auto& [size, tensor] : by_size_) {
      if (size.first >= elements || ++tried > most_shapes) break;
      if (std::ranges::equal(size.second, weight, std::less_equal<>())) return tensor;
    }
    return nullptr;
  }

 private:
  // Far more than a real module has. The smallest come first, and are the likeliest to fit.
  static constexpr size_t most_shapes = 256;

  std::map<std::pair<u64, Shape>, const StoredTensor*> by_size_;
};

using SuspectsByModule = std::unordered_map<std::string_view, Suspects>;

std::string pairing_advice(const std::string& weight, const std::string& scale) {
  // --scale cannot escape `=` or `*` in a name.
  if ((weight + scale).find_first_of("=*") != std::string::npos) return {};
  return fmt::format(": if it is, pair them with --scale {}", shell_word(weight + "=" + scale));
}

std::string why_scale_expected(const Scope& scope, const OutputTensor& weight,
                               const SuspectsByModule& suspects) {
  if (scope.about.labels_layers) return {};
  // Beside `a.b.weight` are `a.b.*` and `a.b.weight.*`.
  for (const std::string& module : {std::string(module_of(weight.name)), weight.name + "."}) {
    const auto found = suspects.find(module);
    const StoredTensor* scale =
        found == suspects.end() ? nullptr : found->second.find_scale(weight.shape);
    if (scale)
      return fmt::format("{} looks like one{}", quote(scale->name),
                         pairing_advice(weight.name, scale->name));
  }
  if (scope.about.declared)
    return "the config declares quantization: is a shard missing? (see --scales-from)";
  if (scope.weights.extent == WeightSet::Extent::lone_shard)
    return "it is one shard of several, and the scale may be in another (see --scales-from)";
  return scope.found_quantized ? "other weights have one: is a shard missing? (see --scales-from)"
                               : "";
}

void review(const Scope& scope, std::span<const OutputTensor> weights,
            std::vector<Finding>& findings) {
  if (weights.empty()) return;
  SuspectsByModule suspects;
  scope.for_each_unclaimed([&](const StoredTensor& tensor) {
    if (contains(lowercase(last_component(tensor.name)), "scale"))
      suspects[module_of(tensor.name)].add(tensor);
  });

  for (const OutputTensor& weight : weights) {
    if (weight.shape.size() < 2) continue;
    const std::string reason = why_scale_expected(scope, weight, suspects);
    findings.push_back(
        reason.empty()
            ? make_finding(Code::unscaled_fp8, weight.location(),
                           "{} is FP8 with no scale, so its values are taken as they are",
                           quote(weight.name))
            : make_finding(Code::missing_scale, weight.location(),
                           "{} is FP8 with no scale, but {}; only if you know that it needs none, "
                           "pass --allow missing-scale",
                           quote(weight.name), reason));
  }
}

}  // namespace

Family family() { return {.recognize_last = recognize, .review = review, .alphabet = float_codes}; }

}  // namespace unquant::plain_fp8
