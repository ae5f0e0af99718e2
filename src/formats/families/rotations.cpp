// Rotations and smoothing that act at run time. The weights were quantized in the rotated basis, so
// they decode without complaint and compute nonsense once the run-time half is gone.
//
// Some exports write no config key, and then these tensors are the only trace:
//
//   hadamard_matrix, transform_matrix, spinquant_*   auto-round, algorithms/transforms/
//   shared_input_rotation_*                          Quark, torch/algorithm/rotation/
//   *_quantizer._pre_quant_scale                     ModelOpt, export/quant_utils.py
#include "formats/weight.h"

namespace unquant::rotations {
namespace {

std::string_view what_it_is(std::string_view name) {
  const std::string_view last = last_component(name);
  if (is_one_of(last, {"hadamard_matrix", "transform_matrix"}) || last.starts_with("spinquant_") ||
      last.starts_with("shared_input_rotation_"))
    return "a rotation";
  return name.ends_with("_quantizer._pre_quant_scale") ? "a scaling of the input" : "";
}

/// The finding is about the set, so that excluding this tensor does not hide it.
void review(const Scope& scope, std::span<const OutputTensor> /*weights*/,
            std::vector<Finding>& findings) {
  if (!scope.has_quantized_weights() && !scope.about.stored_dense) return;
  scope.for_each_unclaimed([&](const StoredTensor& tensor) {
    const std::string_view what = what_it_is(tensor.name);
    if (what.empty()) return;
    findings.push_back(
        make_finding(Code::unsupported, {tensor.file->path()},
                     "{} is {} that acts at run time, which a dense model would not apply",
                     quote(tensor.name), what));
  });
}

}  // namespace

Family family() {
  return {
      .keys = {.refused = {"rotation", "rotation_config", "spinquant_config", "hadamard_config"}},
      .review = review,
  };
}

}  // namespace unquant::rotations
