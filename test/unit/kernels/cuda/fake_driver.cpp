#include "unit/kernels/cuda/fake_driver.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#include "unit/kernels/cuda/host_launch.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

using Timing = FakeDriver::Timing;

FakeDriver* installed = nullptr;

Timing timing() { return installed ? installed->timing : Timing::when_waited_for; }

/// Misuses are found on worker threads and in destructors, where a test cannot fail politely.
void insist(bool condition, const char* misuse) {
  if (condition) return;
  std::fprintf(stderr, "misuse of the CUDA runtime: %s\n", misuse);
  std::abort();
}

void record(Call call) {
  if (!installed) return;
  installed->calls.push_back(call);
  if (installed->fails && installed->fails(call, installed->calls.size() - 1)) {
    throw cuda::Failure(FakeDriver::failure_message);
  }
}

/// Blocks of memory, by their start.
class Ranges {
 public:
  void add(const void* start, u64 bytes) { sizes_[address(start)] = bytes; }
  bool remove(const void* start) { return sizes_.erase(address(start)) == 1; }
  bool empty() const { return sizes_.empty(); }

  bool holds(const void* start, u64 bytes = 1) const {
    auto block = sizes_.upper_bound(address(start));
    if (block == sizes_.begin()) return false;
    --block;
    return address(start) + bytes <= block->first + block->second;
  }

 private:
  static u64 address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  std::map<u64, u64> sizes_;
};

class FakeRuntime final : public cuda::Runtime {
 public:
  ~FakeRuntime() override {
    insist(memory_.empty(), "device memory leaked");
    insist(pinned_.empty(), "host memory was left pinned");
    insist(streams_.empty(), "a stream leaked");
  }

  std::string name() override {
    const auto lock = enter(Call::name);
    return FakeDriver::device_name;
  }

  void* allocate(u64 bytes) override {
    const auto lock = enter(Call::allocate);
    void* memory = ::operator new(bytes, alignment);
    std::memset(memory, 0xCD, bytes);
    memory_.add(memory, bytes);
    return memory;
  }

  void release(void* memory) noexcept override {
    const std::scoped_lock lock(mutex_);
    insist(memory_.remove(memory), "released memory that was not allocated");
    check_queued_work();
    ::operator delete(memory, alignment);
  }

  void pin(void* memory, u64 bytes) override {
    const auto lock = enter(Call::pin);
    insist(!pinned_.holds(memory), "pinned memory twice");
    pinned_.add(memory, bytes);
  }

  void unpin(void* memory) noexcept override {
    const std::scoped_lock lock(mutex_);
    insist(pinned_.remove(memory), "unpinned memory that was not pinned");
    check_queued_work();
  }

  cuda::Stream create_stream() override {
    const auto lock = enter(Call::create_stream);
    return &streams_.emplace_back();
  }

  void destroy_stream(cuda::Stream stream) noexcept override {
    const std::scoped_lock lock(mutex_);
    insist(queue_of(stream).empty(), "destroyed a stream with work in it");
    streams_.remove_if([&](const Queue& queue) { return &queue == stream; });
  }

  void upload(void* device, const void* host, u64 bytes, cuda::Stream stream) override {
    const auto lock = enter(Call::upload);
    enqueue(stream,
            {transfer_check(device, host, bytes), [=] { std::memcpy(device, host, bytes); }});
  }

  void download(void* host, const void* device, u64 bytes, cuda::Stream stream) override {
    const auto lock = enter(Call::download);
    enqueue(stream,
            {transfer_check(device, host, bytes), [=] { std::memcpy(host, device, bytes); }});
  }

  void clear(void* device, u64 bytes, cuda::Stream stream) override {
    const auto lock = enter(Call::clear);
    enqueue(stream, {[=, this] { return memory_.holds(device, bytes); },
                     [=] { std::memset(device, 0, bytes); }});
  }

  void launch(const cuda::Launch& job, cuda::Stream stream) override {
    const auto lock = enter(Call::launch);
    enqueue(stream, {[job, this] { return is_on_device(job); },
                     [job] {
                       launch_on_host(job);
                       if (installed && installed->after_kernel) installed->after_kernel(job);
                     }});
  }

  void wait(cuda::Stream stream) override {
    if (installed && installed->before_wait) installed->before_wait();
    const std::scoped_lock lock(mutex_);
    const Queue queue = std::exchange(queue_of(stream), {});
    record(Call::wait);
    if (timing() == Timing::other_streams_first) {
      for (Queue& other : streams_) {
        for (const Work& work : std::exchange(other, {})) work.run();
      }
    }
    for (const Work& work : queue) work.run();
  }

 private:
  static constexpr std::align_val_t alignment{256};

  struct Work {
    std::function<bool()> has_its_memory;
    std::function<void()> run;
  };
  using Queue = std::vector<Work>;

  std::unique_lock<std::mutex> enter(Call call) {
    std::unique_lock lock(mutex_);
    record(call);
    return lock;
  }

  Queue& queue_of(cuda::Stream stream) {
    insist(std::ranges::any_of(streams_, [&](const Queue& queue) { return &queue == stream; }),
           "used a stream that does not exist");
    return *static_cast<Queue*>(stream);
  }

  void enqueue(cuda::Stream stream, Work work) {
    insist(work.has_its_memory(), "queued work on memory that is not the device's");
    Queue& queue = queue_of(stream);
    if (timing() == Timing::at_once) {
      work.run();
    } else {
      queue.push_back(std::move(work));
    }
  }

  void check_queued_work() const {
    for (const Queue& queue : streams_) {
      for (const Work& work : queue) insist(work.has_its_memory(), "gave up memory still in use");
    }
  }

  std::function<bool()> transfer_check(const void* device, const void* host, u64 bytes) const {
    return [=, this, was_pinned = pinned_.holds(host)] {
      return memory_.holds(device, bytes) && (!was_pinned || pinned_.holds(host, bytes));
    };
  }

  bool is_on_device(cuda::Launch job) const {
    bool held = memory_.holds(job.out, output_bytes(job.rect, job.dtype)) &&
                memory_.holds(job.non_finite, sizeof(u32));
    for_each_array(job.slice, [&](const void* array) { held &= !array || memory_.holds(array); });
    return held;
  }

  std::mutex mutex_;
  Ranges memory_;
  Ranges pinned_;
  std::list<Queue> streams_;
};

}  // namespace

FakeDriver::FakeDriver() { installed = this; }
FakeDriver::~FakeDriver() { installed = nullptr; }

u64 FakeDriver::count(Call call) const { return std::ranges::count(calls, call); }

}  // namespace unquant::test

namespace unquant::cuda {

std::unique_ptr<Runtime> open_runtime(int index) {
  test::record(test::Call::open);
  if (index != 0) throw Failure("no such device: the driver shows 1 GPU(s)");
  return std::make_unique<test::FakeRuntime>();
}

std::string toolkit_version() { return "0.0"; }

}  // namespace unquant::cuda
