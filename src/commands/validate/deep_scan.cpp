#include "commands/validate/validate.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/view.h"
#include "formats/descriptors.h"

namespace unquant {
namespace {

constexpr u64 suspicious_tail = MiB;

/// Reports a long tail of zeros, but mildly: one that starts inside a row was reported on opening.
void check_tail(const Shard& shard, Findings& findings) {
  const Input& file = *shard.file;
  if (shard.header.tensors.empty() || shard.header.data_offset == 0 ||
      file.size() - shard.header.data_offset < suspicious_tail)
    return;
  const std::string tail = file.read_text(file.size() - suspicious_tail, suspicious_tail);
  if (tail.find_first_not_of('\0') != std::string::npos) return;
  const bool is_reported = std::ranges::any_of(findings.all(), [&](const Finding& finding) {
    return finding.code == Code::zero_tail && finding.location.file == file.path();
  });
  if (is_reported) return;
  findings.add(mild_if(true, make_finding(Code::zero_tail, {file.path()},
                                          "it ends in 1 MiB or more of zeros, as a download that "
                                          "was cut off does; compare its checksum")));
}

void check_sums(const Shard& shard, u64 threads, Findings& findings) {
  // Tensors that share a storage each list its checksum, which is checked only once.
  std::vector<SummedBytes> all = shard.header.summed;
  const auto place = [](const SummedBytes& bytes) {
    return std::tie(bytes.file->path(), bytes.offset);
  };
  std::ranges::sort(all, {}, place);
  all.erase(std::ranges::unique(all, {}, place).begin(), all.end());
  std::vector<u8> is_sound(all.size());
  for_each_in_parallel(all.size(), threads,
                       [&](u64 i) { is_sound[i] = has_its_crc(all[i]) ? 1 : 0; });
  for (size_t i = 0; i < all.size(); ++i) {
    if (is_sound[i] != 0) continue;
    findings.add(Code::bad_checksum, {all[i].file->path()},
                 "the storage at byte {} has a wrong CRC, so its values have changed since they "
                 "were saved; download or copy the file again",
                 all[i].offset);
  }
}

/// Floats are decoded even where `convert` would copy them, since that is what finds NaNs.
ViewList views_of(const Model& model, const TypeOptions& options) {
  OutputTypes types(options);
  ViewList views;
  for (const ModelSet& set : model.sets) {
    const std::vector<DType> converted = types.of(set);
    for (size_t i = 0; i < set.tensors.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      const DType stored = tensor.stored_dtype();
      if (!tensor.quantized() && !is_dense_float(stored)) {
        views.push_back({&tensor, {stored}, true});
      } else if (options.dtype && converted[i] != DType::F64) {
        views.push_back({&tensor, {converted[i]}});
      } else {
        views.push_back(
            {&tensor, {!tensor.quantized() && dtype_bits(stored) == 16 ? stored : DType::F32}});
      }
    }
  }
  return views;
}

void report_anomalies(const View& view, const Anomalies& seen, std::optional<DType> wanted,
                      Findings& findings) {
  const OutputTensor& tensor = *view.tensor;
  if (seen.zero_scales > 0) findings.add(zero_scale_finding(tensor));
  if (seen.nans > 0 || (seen.infinities > 0 && !is_clipping_bound(tensor)))
    findings.add(non_finite_finding(tensor, seen));
  if (seen.f32_overflows > 0 && tensor.quantized()) {
    findings.add(overflow_finding(tensor, DType::F32));
  } else if (seen.overflows > 0 && view.output.dtype == wanted) {
    findings.add(Code::out_of_range, tensor.location(),
                 "{} of {} would overflow {}; use a type with more range",
                 count_of(seen.overflows, "value"), quote(tensor.name),
                 dtype_name(view.output.dtype));
  }
}

/// Reports what is wrong with each view as soon as it and all before it have been scanned, so that
/// the order does not depend on the threads. Any thread may call it.
class Reporter {
 public:
  Reporter(const ViewList& views, std::optional<DType> wanted, Findings& findings)
      : views_(views), wanted_(wanted), findings_(findings), states_(views.size()) {}

  void add(const Chunk& chunk) {
    const std::lock_guard lock(mutex_);
    State& state = states_[chunk.item];
    state.units += chunk.end - chunk.begin;
    state.seen += chunk.anomalies;
    advance();
  }

  void add_fault(size_t item, Finding fault) {
    const std::lock_guard lock(mutex_);
    fault.location.tensor = views_[item].tensor->name;
    faults_.try_emplace(item, std::move(fault));
    advance();
  }

  /// Call this and `has_fault` only after the scan, when a faulty view's counts are final.
  void finish() {
    advance();
    if (next_ < views_.size()) throw std::logic_error("the scan left out part of a tensor");
    for (const auto& [item, fault] : faults_)
      report_anomalies(views_[item], states_[item].seen, wanted_, findings_);
  }
  bool has_fault(size_t item) const { return faults_.contains(item); }

 private:
  struct State {
    u64 units = 0;
    Anomalies seen;
  };

  void advance() {
    for (; next_ < views_.size(); ++next_) {
      if (const auto fault = faults_.find(next_); fault != faults_.end()) {
        findings_.add(fault->second);
      } else if (states_[next_].units == views_[next_].tensor->units()) {
        report_anomalies(views_[next_], states_[next_].seen, wanted_, findings_);
      } else {
        return;
      }
    }
  }

  const ViewList& views_;
  std::optional<DType> wanted_;
  Findings& findings_;
  std::mutex mutex_;
  std::vector<State> states_;
  std::map<size_t, Finding> faults_;
  size_t next_ = 0;
};

/// Whether a matrix that scanned as all zero really is: the scan's type may round tiny values away.
bool is_zero_before_rounding(const View& view, Engine& engine) {
  const OutputTensor& tensor = *view.tensor;
  if (!tensor.quantized()) {
    return view.output.dtype == tensor.stored_dtype() ||
           std::ranges::all_of(tensor.parts(), [](const auto* part) { return all_zero(*part); });
  }
  if (view.output.dtype == DType::F32) return true;
  const std::vector<ViewList> lists{{{&tensor, {DType::F32}}}};
  std::atomic<bool> zero = true;
  engine.stream(lists, [&](const Chunk& chunk) {
    if (!all_zero(DType::F32, chunk.bytes)) zero = false;
  });
  return zero;
}

}  // namespace

EngineReport scan_data(const Model& model, const ValidateOptions& options, Findings& findings,
                       Progress& progress) {
  const std::vector<ViewList> lists{views_of(model, options.types)};
  const ViewList& views = lists.front();
  const Workload workload(lists);
  Engine engine(options.resources, workload, findings);
  progress.total += workload.dense_bytes;

  Reporter reporter(views, options.types.dtype, findings);
  std::vector<std::atomic<bool>> has_value(views.size());
  engine.stream(
      lists,
      [&](const Chunk& chunk) {
        reporter.add(chunk);
        if (chunk.begin == 0) progress.begin_shard(chunk.view.tensor->first_codes().file->path());
        std::atomic<bool>& seen = has_value[chunk.item];
        if (!seen && !all_zero(chunk.view.output.dtype, chunk.bytes)) seen = true;
        progress.done.fetch_add(chunk.bytes.size(), std::memory_order_relaxed);
      },
      [&](const ViewRange& range, const Error& error) {
        if (info(error.finding().code).topic != Topic::data) return false;
        reporter.add_fault(range.item, error.finding());
        return true;
      });

  reporter.finish();
  for (size_t i = 0; i < views.size(); ++i) {
    const OutputTensor& tensor = *views[i].tensor;
    // Fused experts stack their biases, which are often zero.
    const bool matrix = !views[i].verbatim && tensor.shape.size() >= 2 && tensor.units() > 0 &&
                        !tensor.name.ends_with("bias");
    if (!matrix || has_value[i] || reporter.has_fault(i) ||
        !is_zero_before_rounding(views[i], engine))
      continue;
    findings.add(Code::zero_matrix, tensor.location(),
                 "the matrix {} is all zero; it may never have been loaded or trained",
                 quote(tensor.name));
  }
  for (const WeightSet& weights : model.checkpoint.sets) {
    for (const Shard& shard : weights.shards) {
      check_tail(shard, findings);
      check_sums(shard, options.resources.usable_threads(), findings);
    }
  }
  return engine.report();
}

}  // namespace unquant
