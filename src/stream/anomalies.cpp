#include "stream/anomalies.h"

#include "core/text.h"
#include "decode/cpu/cpu_decoder.h"

namespace unquant {

Finding zero_scale_finding(const OutputTensor& tensor) {
  return make_finding(
      Code::zero_scale, tensor.location(),
      "{} has a scale of zero, which erases the weights under it; if that is meant, "
      "pass --allow zero-scale",
      quote(tensor.name));
}

Finding overflow_finding(const OutputTensor& tensor, DType dtype) {
  return make_finding(
      Code::overflow, tensor.location(),
      "{} has finite values that overflow {}; {}convert --on-overflow saturate|inf goes on",
      quote(tensor.name), dtype_name(dtype),
      dtype == DType::F16 ? "--dtype bf16 has more range, and " : "");
}

Finding non_finite_finding(const OutputTensor& tensor, const Anomalies& seen) {
  return make_finding(Code::non_finite, tensor.location(),
                      "{} holds {} and {}; check whether training or quantization diverged",
                      quote(tensor.name), count_of(seen.nans, "NaN"),
                      count_of(seen.infinities, "infinite value"));
}

bool is_clipping_bound(const OutputTensor& tensor) {
  return tensor.units() == 1 && is_one_of(last_component(tensor.name),
                                          {"input_min", "input_max", "output_min", "output_max"});
}

Anomalies find_stored_anomalies(const View& view, std::span<const u8> bytes) {
  Anomalies seen = count_non_finite(view.output.dtype, bytes);
  if (seen.infinities > 0 && is_clipping_bound(*view.tensor)) seen.infinities = 0;
  return seen;
}

void AnomalyLog::add(const Chunk& chunk) {
  if (!chunk.anomalies.any()) return;
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[{chunk.task.list, chunk.task.item}];
  entry.view = chunk.task.view;
  entry.seen += chunk.anomalies;
}

std::vector<AnomalyLog::Entry> AnomalyLog::entries() const {
  std::vector<Entry> all;
  all.reserve(entries_.size());
  for (const auto& [position, entry] : entries_) all.push_back(entry);
  return all;
}

}  // namespace unquant
