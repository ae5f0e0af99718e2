#include "inspect/inspect.h"

#include <unordered_set>

namespace unquant {
namespace {

void count(Totals& totals, const auto& tensor, u64 parameters, u64 dense_bytes) {
  ++totals.tensors;
  totals.parameters += parameters;
  totals.stored_bytes += tensor.stored_bytes();
  totals.dense_bytes += dense_bytes;
}

}  // namespace

InspectReport inspect(const InspectOptions& options, Findings& findings) {
  ModelLoader loader(options.model);
  InspectReport report{loader.load(options.source, findings), {}};
  loader.finish(findings);

  OutputTypes types(options.types);
  for (const ModelSet& set : report.model->sets) {
    InspectedSet inspected{&set, types.decoded_type(set), types.of(set), {}, {}};
    for (size_t i = 0; i < set.tensors.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      for (Totals* totals : {&inspected.totals, &inspected.formats[format_of(tensor)]}) {
        count(*totals, tensor, element_count(tensor.shape),
              dense_bytes(tensor, inspected.types[i]));
      }
    }
    for (const RefusedWeight& tensor : set.refused) {
      for (Totals* totals : {&inspected.totals, &inspected.formats["undecodable"]}) {
        count(*totals, tensor, 0, 0);
        totals->undecodable_bytes += tensor.stored_bytes();
      }
    }
    report.sets.push_back(std::move(inspected));
  }
  types.report_unused(findings);
  return report;
}

std::string format_of(const OutputTensor& tensor) {
  return tensor.quantized() ? tensor.main_recipe().format
                            : std::string(dtype_name(tensor.stored_dtype()));
}

std::vector<const StoredTensor*> stored_tensors(const ModelSet& set) {
  const auto& all = set.weights->tensors;
  std::vector<const StoredTensor*> own(
      all.begin(), all.begin() + static_cast<std::ptrdiff_t>(set.weights->own_count));
  if (set.unselected == 0) return own;
  std::unordered_set<const StoredTensor*> used;
  const auto add = [&](const std::vector<const StoredTensor*>& parts) {
    used.insert(parts.begin(), parts.end());
  };
  for (const OutputTensor& tensor : set.tensors) add(tensor.parts());
  for (const RefusedWeight& weight : set.refused) add(weight.parts);
  std::erase_if(own, [&](const StoredTensor* tensor) { return !used.contains(tensor); });
  return own;
}

}  // namespace unquant
