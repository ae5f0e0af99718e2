#include "commands/diff.h"

#include <algorithm>
#include <cmath>

#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "model/pairing.h"

namespace unquant {
namespace {

DType precision_of(const OutputTensor& tensor) {
  return tensor.quantized() ? DType::F32 : tensor.stored_dtype();
}

View view_of(const OutputTensor& tensor) { return view_as(tensor, precision_of(tensor)); }

std::string type_text(const OutputTensor& tensor) {
  return fmt::format("{} {}", tensor.quantized() ? "decoded" : dtype_name(tensor.stored_dtype()),
                     shape_text(tensor.shape));
}

class Differ {
 public:
  Differ(const DiffOptions& options, Findings& findings, DiffReport& report)
      : options_(options), findings_(findings), report_(report) {}

  void pair_up(const Model& a, const Model& b) {
    for (const TensorPair& pair : pair_tensors(a, b)) {
      if (!pair.b) {
        note_one_sided(pair.name, *pair.a, options_.a, report_.only_in_a);
      } else if (!pair.a) {
        note_one_sided(pair.name, *pair.b, options_.b, report_.only_in_b);
      } else {
        add_pair(pair.name, *pair.a, *pair.b);
      }
    }
  }

  void compare_values(Progress& progress) {
    const auto side_a = std::span(sides_).first(1);
    const auto side_b = std::span(sides_).last(1);
    const Workload workload(side_a, side_b);
    Engine engine(options_.resources, workload, findings_);
    progress.total = workload.dense_bytes;
    std::mutex mutex;
    AnomalyLog log;
    engine.zip(sides_[0], sides_[1], [&](const Chunk& a, const Chunk& b) {
      for (const Chunk* chunk : {&a, &b}) {
        const OutputTensor& tensor = *chunk->view.tensor;
        if (chunk->anomalies.f32_overflows > 0) throw Error(overflow_finding(tensor, DType::F32));
        if (chunk->anomalies.zero_scales > 0 && !findings_.policy().allows(Code::zero_scale))
          throw Error(zero_scale_finding(tensor));
        log.add(*chunk);
      }
      if (a.begin == 0) progress.begin_shard(a.view.tensor->first_codes().file->path());
      const Distance distance =
          compare({a.bytes.data(), a.view.output.dtype}, {b.bytes.data(), b.view.output.dtype},
                  a.end - a.begin, options_.tolerance, simd_name());
      progress.done.fetch_add(a.bytes.size(), std::memory_order_relaxed);
      const std::lock_guard lock(mutex);
      report_.tensors[a.item].distance += distance;
    });
    for (const auto& [view, seen] : log.entries()) {
      if (seen.zero_scales > 0) findings_.add(zero_scale_finding(*view.tensor));
    }
    report_.engine = engine.report();
  }

  void rank() {
    std::ranges::stable_sort(
        report_.tensors, std::greater<>(), [](const DiffReport::Compared& tensor) {
          const double error = tensor.distance.relative_rms();
          return std::pair(tensor.distance.differing > 0, std::isnan(error) ? HUGE_VAL : error);
        });
    for (const auto& [name, elements, distance] : report_.tensors) {
      if (distance.differing == 0) break;
      findings_.add(Code::values_differ, {"", name}, "{}: {} of {} differ, by up to {:.3g}",
                    quote(name), with_commas(distance.differing), count_of(elements, "value"),
                    distance.largest_error);
    }
  }

 private:
  void note_one_sided(const std::string& name, const OutputTensor& tensor, const Path& side,
                      std::vector<std::string>& list) {
    list.push_back(name);
    findings_.add(Code::one_sided, {tensor.location().file, name}, "{} is only in {}", quote(name),
                  side.string());
  }

  void add_pair(const std::string& name, const OutputTensor& a, const OutputTensor& b) {
    if (a.shape != b.shape || !comparable(precision_of(a), precision_of(b))) {
      report_.mismatched.push_back({name, type_text(a), type_text(b)});
      findings_.add(Code::shape_differs, {"", name}, "{} is {} in A, but {} in B", quote(name),
                    type_text(a), type_text(b));
      return;
    }
    sides_[0].push_back(view_of(a));
    sides_[1].push_back(view_of(b));
    report_.tensors.push_back({name, a.units(), {}});
  }

  const DiffOptions& options_;
  Findings& findings_;
  DiffReport& report_;
  std::array<ViewList, 2> sides_;
};

}  // namespace

void diff(const DiffOptions& options, Findings& findings, Progress& progress, DiffReport& report) {
  ModelLoader loader(options.model);
  const auto a = loader.load(options.a, findings);
  const auto b = loader.load_reference(options.b, findings);
  loader.finish(findings);
  if (findings.failed()) return;

  Differ differ(options, findings, report);
  differ.pair_up(*a, *b);
  if (report.tensors.empty() && report.mismatched.empty()) {
    Finding nothing = make_finding(
        Code::one_sided, {},
        "A and B have no tensor in common, so nothing was compared; 'unquant inspect --tensors' "
        "shows their names, and --rename changes those of A");
    nothing.fatal = true;
    findings.add(std::move(nothing));
  }
  differ.compare_values(progress);
  a->checkpoint.check_unchanged();
  b->checkpoint.check_unchanged();
  differ.rank();
  report.compared = true;
}

}  // namespace unquant
