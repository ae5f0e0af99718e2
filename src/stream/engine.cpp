#include "stream/engine.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "core/interrupt.h"
#include "core/text.h"
#include "decode/cpu/cpu_decoder.h"

namespace unquant {
namespace {

constexpr u64 least_memory_per_reader = 64 * KiB;

// Smaller inputs stay cached for the next command; larger ones would only evict other things.
constexpr u64 cached_input_bytes = 4 * GiB;

ReadLimits cpu_limits(u64 memory) {
  return {.slice_bytes = memory / 8 * 5,
          .parameter_bytes = memory / 8,
          .chunk_bytes = memory / 8,
          .ideal_chunk_bytes = 256 * KiB,  // Written while still in the second-level cache.

          .task_units = MiB};
}

/// A GPU decoder holds two of everything, each with up to a quarter to spare.
ReadLimits gpu_limits(u64 memory) {
  return {.slice_bytes = memory / 32 * 7,
          .parameter_bytes = memory / 16,
          .chunk_bytes = memory / 8,
          .ideal_chunk_bytes = 4 * MiB,  // Dwarfs the cost of a launch.

          .task_units = 2 * MiB};
}

u64 gpu_threshold() {
  const char* setting = std::getenv("UNQUANT_GPU_THRESHOLD");
  if (!setting || *setting == '\0') return gpu_worthwhile_bytes;
  const auto size = parse_size(setting);
  if (!size)
    fail(Code::usage, {}, "UNQUANT_GPU_THRESHOLD is {}, not a size such as 8GB", quote(setting));
  return *size;
}

}  // namespace

Workload::Workload(std::span<const ViewList> lists) {
  for (const ViewList& list : lists) {
    for (const View& view : list) {
      dense_bytes += view.bytes();
      if (!view.verbatim) decoded_bytes += view.bytes();
      stored_bytes += view.tensor->stored_bytes();
      u64 width = 0;
      for (const Segment& segment : view.tensor->segments) {
        widest_band = std::max(widest_band, ++width);
        if (segment.ends_band) width = 0;
      }
    }
  }
}

Engine::Engine(const Resources& resources, const Workload& workload, Findings& findings,
               u64 readers_per_worker) {
  readers_per_worker *= workload.widest_band;
  simd_name();  // Refuses a bad UNQUANT_SIMD before any work.
  threads_ = resources.usable_threads();
  const u64 memory =
      resources.max_memory > 0 ? resources.max_memory : threads_ * default_memory_per_thread;
  threads_ = std::clamp<u64>(memory / readers_per_worker / least_memory_per_reader, 1, threads_);
  choose_device(resources, workload.decoded_bytes, findings);

  const u64 share = std::max(memory / readers_per_worker / threads_, least_memory_per_reader);
  limits_ = gpu_ ? gpu_limits(share) : cpu_limits(share);
  limits_.chunk_rows = resources.chunk_rows;
  limits_.drop_cache = workload.stored_bytes > cached_input_bytes;
}

void Engine::choose_device(const Resources& resources, u64 decoded_bytes, Findings& findings) {
  const bool automatic = resources.device == Resources::Device::automatic;
  if (resources.device == Resources::Device::cpu) return;
  if (automatic && (decoded_bytes / threads_ < gpu_threshold() || cuda::toolkit_version().empty()))
    return;
  device_index_ = resources.device_index;
  try {
    gpu_ = std::make_unique<cuda::Gpu>(cuda::open_runtime(device_index_), automatic, findings);
  } catch (const cuda::Failure& failure) {
    if (!automatic) {
      fail(Code::device_failed, {}, "cannot use cuda:{}: {}; --device cpu gives the same bytes",
           device_index_, failure.what());
    }
    findings.add(Code::device_fallback, {}, "using the CPU: {}", failure.what());
  }
}

RowReader Engine::make_reader() const {
  return {[this] { return gpu_ ? gpu_->make_decoder() : make_cpu_decoder(); }, limits_};
}

void Engine::check_running() const {
  check_interrupt();
  if (failed_.load(std::memory_order_relaxed)) throw Cancelled{};
}

void Engine::run_workers(TaskQueue& queue, const std::function<void()>& work) {
  failed_ = false;
  std::exception_ptr first_failure;
  const auto guarded = [&] {
    try {
      work();
    } catch (...) {
      if (!failed_.exchange(true)) first_failure = std::current_exception();
      queue.close();
    }
  };
  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < threads_) helpers.emplace_back(guarded);
    } catch (const std::system_error&) {
      threads_ = helpers.size() + 1;  // A limit on processes or memory: fewer will do.
    }
    guarded();
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

void Engine::stream(std::span<const ViewList> lists,
                    const std::function<void(const Chunk&)>& consume,
                    const std::function<bool(const Task&, const Error&)>& recover) {
  TaskQueue queue(lists,
                  [&](const Task& start) { return limits_.task_end(start.view, start.begin); });
  run_workers(queue, [&] {
    RowReader reader = make_reader();
    TaskQueue::Assignment assigned;
    const RowReader::TaskSource source = [&] { return queue.next(assigned); };
    while (true) {
      check_running();
      std::optional<Chunk> chunk;
      try {
        chunk = reader.next(source);
      } catch (const Error& error) {
        if (!recover || !recover(reader.current_task(), error)) throw;
        continue;
      }
      if (!chunk) return;
      consume(*chunk);
    }
  });
}

EngineReport Engine::report() const {
  if (!gpu_) return {"cpu", std::string(simd_name()), threads_};
  return {fmt::format("cuda:{}{}", device_index_, gpu_->given_up() ? "+cpu" : ""), gpu_->name(),
          threads_};
}

}  // namespace unquant
