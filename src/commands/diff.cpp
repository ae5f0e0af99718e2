#include "commands/diff.h"

#include <algorithm>
#include <cmath>

#include "base/threads.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "model/pairing.h"

namespace unquant {
namespace {

DType precision_of(const OutputTensor& tensor) {
  return tensor.quantized() ? DType::F32 : tensor.stored_dtype();
}

View view_of(const OutputTensor& tensor) {
  const DType type = precision_of(tensor);
  return {&tensor, {type}, tensor.can_be_copied_as(type)};
}

std::string type_text(const OutputTensor& tensor) {
  return fmt::format("{} {}", tensor.quantized() ? "decoded" : dtype_name(tensor.stored_dtype()),
                     shape_text(tensor.shape));
}

/// One side of one task. The two sides' chunks need not end at the same places.
class Cursor {
 public:
  Cursor(const Engine& engine, const Policy& policy, AnomalyLog& log)
      : reader_(engine.make_reader()), policy_(policy), log_(log) {}

  void start(const Task& task) {
    task_ = task;
    view_ = task.view;
  }

  /// How many values are at hand, after reading more if there were none.
  u64 fill() {
    if (rest_.empty()) {
      const Chunk chunk =
          reader_.next([&](bool /*may_wait*/) { return std::exchange(task_, std::nullopt); })
              .value();
      if (chunk.anomalies.f32_overflows > 0)
        throw Error(overflow_finding(*view_.tensor, DType::F32));
      if (chunk.anomalies.zero_scales > 0 && !policy_.allows(Code::zero_scale))
        throw Error(zero_scale_finding(*view_.tensor));
      log_.add(chunk);
      rest_ = chunk.bytes;
    }
    return rest_.size() / dtype_width(view_.output.dtype);
  }

  Side take(u64 count) {
    const Side side{rest_.data(), view_.output.dtype};
    rest_ = rest_.subspan(count * dtype_width(view_.output.dtype));
    return side;
  }

 private:
  RowReader reader_;
  const Policy& policy_;
  AnomalyLog& log_;
  std::optional<Task> task_;
  View view_;
  std::span<const u8> rest_;
};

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
    TaskQueue queue(side_a, side_b, engine.budget());

    std::mutex mutex;
    AnomalyLog log;
    engine.run_workers(queue, [&] {
      Cursor a(engine, findings_.policy(), log);
      Cursor b(engine, findings_.policy(), log);
      TaskQueue::Claim claim;
      while (const std::optional<Task> task = queue.next(claim)) {
        if (task->begin == 0) progress.begin_shard(task->view.tensor->first_codes().file->path());
        a.start(*task);
        b.start(queue.twin_of(*task, claim));
        Distance distance;
        for (u64 left = task->end - task->begin, count = 0; left > 0; left -= count) {
          check_interrupt();
          count = std::min(a.fill(), b.fill());
          distance += compare(a.take(count), b.take(count), count, options_.tolerance, simd_name());
          progress.done.fetch_add(count * dtype_width(task->view.output.dtype),
                                  std::memory_order_relaxed);
        }
        const std::lock_guard lock(mutex);
        report_.tensors[task->item].distance += distance;
      }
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
  differ.compare_values(progress);
  a->checkpoint.check_unchanged();
  b->checkpoint.check_unchanged();
  differ.rank();
  report.compared = true;
}

}  // namespace unquant
