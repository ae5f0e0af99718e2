#include "io/mapping.h"

#include <sys/mman.h>

#include <mutex>

#include "core/buffer.h"

namespace unquant {
namespace {

thread_local Mapping* latest_mapping = nullptr;

/// Linux answers a fault by mapping all the cached pages of an aligned window of this size.
constexpr u64 fault_window = 64 * KiB;

/// Prefetching does not reach a page that is not yet mapped. MAP_POPULATE would map them too, but
/// it then looks each one up again, which costs more than these faults.
void fault_in(std::span<const u8> pages) {
  const volatile u8* bytes = pages.data();
  for (u64 at = 0; at < pages.size(); at += fault_window) static_cast<void>(bytes[at]);
  static_cast<void>(bytes[pages.size() - 1]);  // The pages need not start where a window does.
}

}  // namespace

Mapping::Mapping(const Descriptor& file, const Path& path, u64 offset, u64 length)
    : skip_(offset % page_size()), next_(latest_mapping) {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, nullptr);
  });

  void* start = mmap(nullptr, skip_ + length, PROT_READ, MAP_SHARED, file.number(),
                     static_cast<off_t>(offset - skip_));
  if (start == MAP_FAILED) fail_errno("map it (--io read may work)", path);
  pages_ = {static_cast<u8*>(start), skip_ + length};
  latest_mapping = this;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  fault_in(pages_);
}

Mapping::~Mapping() {
  Mapping** link = &latest_mapping;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
  munmap(pages_.data(), pages_.size());
}

void Mapping::on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  for (Mapping* mapping = latest_mapping; mapping; mapping = mapping->next_) {
    const std::span<u8> pages = mapping->pages_;
    const auto* address = static_cast<const u8*>(info->si_addr);
    if (address < pages.data() || address >= pages.data() + pages.size()) continue;
    mapping->intact_ = false;
    if (mmap(pages.data(), pages.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
             0) != MAP_FAILED)
      return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace unquant
