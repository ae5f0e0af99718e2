#include "engine/engine.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "base/text.h"
#include "base/threads.h"
#include "engine/encode/jobs.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant {
namespace {

/// The decoded bytes for each worker from which `--device auto` takes the GPU. Unless the user has
/// set that, it never does.
u64 gpu_threshold() {
  const char* setting = std::getenv("UNQUANT_GPU_THRESHOLD");
  if (!setting || *setting == '\0') return UINT64_MAX;
  const auto size = parse_size(setting);
  if (!size)
    fail(Code::usage, {}, "UNQUANT_GPU_THRESHOLD is {}, not a size such as 8GB", quote(setting));
  return *size;
}

/// Reads two views in step. Their chunks need not end at the same places.
class PairJob final : public Job {
 public:
  PairJob(const ViewRange& first, const ViewRange& second, const ReadLimits& limits,
          const Engine::Comparer& compare)
      : sides_{{{first, limits}, {second, limits}}}, compare_(compare) {}

  u64 units() const override { return sides_[0].units(); }
  u64 cut(size_t side, u64 begin, u64 count) const override {
    return sides_[side].cut(0, begin, count);
  }
  u64 least_task(u64 at) const override {
    return std::max(sides_[0].least_task(at), sides_[1].least_task(at));
  }
  bool is_scattered(size_t side, u64 at) const override { return sides_[side].is_scattered(0, at); }
  void add_extents(size_t side, Interval range, std::vector<Extent>& extents) const override {
    sides_[side].add_extents(0, range, extents);
  }

  void perform(const Task& task, Worker& worker) const override {
    std::array<Chunk, most_sides> unused;
    for (size_t side = 0; side < most_sides; ++side)
      worker.readers[side].open(*sides_[side].view_range({this, task.units, {task.batches[side]}}));
    for (u64 at = task.units.begin; at < task.units.end;) {
      for (size_t side = 0; side < most_sides; ++side) {
        if (unused[side].bytes.empty()) unused[side] = worker.readers[side].next().value();
      }
      at = std::min(unused[0].end, unused[1].end);
      compare_(take_up_to(at, unused[0]), take_up_to(at, unused[1]));
    }
  }

 private:
  static Chunk take_up_to(u64 end, Chunk& rest) {
    Chunk taken = rest;
    rest.bytes = rest.bytes.subspan((end - rest.begin) * dtype_width(rest.view.output.dtype));
    rest.anomalies = {};
    rest.begin = taken.end = end;
    taken.bytes = taken.bytes.first(taken.bytes.size() - rest.bytes.size());
    return taken;
  }

  std::array<ViewJob, most_sides> sides_;
  const Engine::Comparer& compare_;
};

void work_through(TaskQueue& queue, Worker& worker, const Engine::Recovery& recover) {
  TaskQueue::Claim claim;
  std::optional<Task> other;  // It waits until the reader has given all the chunks before it.
  const Reader::RangeSource source = [&](bool may_wait) -> std::optional<ViewRange> {
    if (!other) other = queue.next(claim, may_wait);
    const auto range = other ? other->job->view_range(*other) : std::nullopt;
    if (range) other.reset();
    return range;
  };

  Reader& reader = worker.readers.front();
  while (true) {
    check_interrupt();
    std::optional<Chunk> chunk;
    try {
      chunk = reader.next(source);
    } catch (const Error& error) {
      if (!recover || !recover(reader.current(), error)) throw;
      continue;
    }
    if (chunk) {
      worker.consume(*chunk);
    } else if (const std::optional<Task> task = std::exchange(other, std::nullopt)) {
      task->job->perform(*task, worker);
    } else {
      return;
    }
  }
}

}  // namespace

Engine::Engine(const Resources& resources, const Workload& workload, Findings& findings)
    : resources_(resources),
      policy_(findings.policy()),
      usable_threads_(resources.usable_threads()) {
  simd_name();  // Refuses a bad UNQUANT_SIMD before any work.
  // Parsing many headers leaves much. A lone tensor is read for a program whose heap is its own.
  if (workload.tensors > 1) release_freed_memory();
  choose_device(workload.decoded_bytes, findings);
  budget_for(workload);
}

void Engine::budget_for(const Workload& workload) {
  in_order_ = workload.writing == Writing::in_order;
  budget_ = divide_memory(resources_, usable_threads_, workload, gpu_ != nullptr);
}

void Engine::choose_device(u64 decoded_bytes, Findings& findings) {
  const bool automatic = resources_.device == Resources::Device::automatic;
  if (resources_.device == Resources::Device::cpu) return;
  if (automatic &&
      (decoded_bytes / usable_threads_ < gpu_threshold() || cuda::toolkit_version().empty()))
    return;
  const int index = resources_.device_index;
  try {
    gpu_ = std::make_unique<cuda::Gpu>(cuda::open_runtime(index), automatic, findings);
  } catch (const cuda::Failure& failure) {
    if (!automatic) {
      fail(Code::device_failed, {}, "cannot use cuda:{}: {}; use --device cpu", index,
           failure.what());
    }
    findings.add(Code::device_fallback, {}, "using the CPU: {}", failure.what());
  }
}

void Engine::stream(std::span<const ViewList> lists, const Consumer& consume,
                    const Recovery& recover) {
  encode::JobMaker encoding(budget_, in_order_);
  std::vector<JobList> jobs(lists.size());
  for (size_t list = 0; list < lists.size(); ++list) {
    for (size_t item = 0; item < lists[list].size(); ++item) {
      const View& view = lists[list][item];
      const ViewRange whole{view, 0, view.tensor->units(), list, item};
      if (view.encoding) {
        encoding.add(whole, jobs[list]);
      } else {
        jobs[list].push_back(std::make_unique<ViewJob>(whole, budget_.read));
      }
    }
  }
  run(jobs, 1, consume, recover);
}

void Engine::stream(const ViewRange& range, const Consumer& consume) {
  JobList jobs;
  jobs.push_back(std::make_unique<ViewJob>(range, budget_.read));
  run({&jobs, 1}, 1, consume, {});
}

void Engine::zip(const ViewList& first, const ViewList& second, const Comparer& compare) {
  JobList jobs;
  for (size_t item = 0; item < first.size(); ++item) {
    const u64 units = first[item].tensor->units();
    jobs.push_back(std::make_unique<PairJob>(ViewRange{first[item], 0, units, 0, item},
                                             ViewRange{second[item], 0, units, 1, item},
                                             budget_.read, compare));
  }
  run({&jobs, 1}, most_sides, {}, {});
}

void Engine::run(std::span<const JobList> lists, size_t readers, const Consumer& consume,
                 const Recovery& recover) {
  const auto make_decoder = [this] {
    return gpu_ ? gpu_->make_decoder(resources_.least_gpu_values) : make_cpu_decoder();
  };
  TaskQueue queue(lists, budget_.fetch);
  const auto work = [&] {
    Worker worker{{}, encode::Encoder(policy_), consume};
    while (worker.readers.size() < readers) worker.readers.emplace_back(budget_.read, make_decoder);
    work_through(queue, worker, recover);
  };

  ThreadGroup workers;
  const std::stop_callback on_failure(workers.token(), [&] { queue.close(); });
  workers.start(budget_.threads - 1, work);
  budget_.threads = workers.started() + 1;
  workers.join(work);
}

EngineReport Engine::report() const {
  if (!gpu_) return {"cpu", std::string(simd_name()), budget_.threads};
  return {fmt::format("cuda:{}{}", resources_.device_index, gpu_->given_up() ? "+cpu" : ""),
          gpu_->name(), budget_.threads, gpu_->chunks()};
}

}  // namespace unquant
