#include "engine/engine.h"

#include <algorithm>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "base/text.h"
#include "base/threads.h"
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

}  // namespace

Engine::Engine(const Resources& resources, const Workload& workload, Findings& findings)
    : resources_(resources), usable_threads_(resources.usable_threads()) {
  simd_name();             // Refuses a bad UNQUANT_SIMD before any work.
  release_freed_memory();  // Parsing many headers leaves much.
  choose_device(workload.decoded_bytes, findings);
  budget_for(workload);
}

void Engine::budget_for(const Workload& workload) {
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

RowReader Engine::make_reader() const {
  return {[this] {
            return gpu_ ? gpu_->make_decoder(resources_.least_gpu_values) : make_cpu_decoder();
          },
          budget_.read};
}

void Engine::run_workers(TaskQueue& queue, const std::function<void()>& work) {
  ThreadGroup workers;
  const std::stop_callback on_failure(workers.token(), [&] { queue.close(); });
  workers.start(budget_.threads - 1, work);
  budget_.threads = workers.started() + 1;
  workers.join(work);
}

void Engine::stream(std::span<const ViewList> lists,
                    const std::function<void(const Chunk&)>& consume,
                    const std::function<bool(const Task&, const Error&)>& recover) {
  TaskQueue queue(lists, {}, budget_);
  run_workers(queue, [&] {
    RowReader reader = make_reader();
    TaskQueue::Claim claim;
    const RowReader::TaskSource source = [&](bool may_wait) { return queue.next(claim, may_wait); };
    while (true) {
      check_interrupt();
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
  if (!gpu_) return {"cpu", std::string(simd_name()), budget_.threads};
  return {fmt::format("cuda:{}{}", resources_.device_index, gpu_->given_up() ? "+cpu" : ""),
          gpu_->name(), budget_.threads, gpu_->chunks()};
}

}  // namespace unquant
