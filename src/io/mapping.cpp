#include "io/mapping.h"

#include <sys/mman.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <mutex>

#include "core/buffer.h"

namespace unquant {
namespace {

thread_local std::atomic<sigjmp_buf*> escape{nullptr};

void on_bus_error(int signal) {
  if (sigjmp_buf* target = escape.load()) siglongjmp(*target, 1);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void catch_bus_errors() {
  struct sigaction action {};
  action.sa_handler = on_bus_error;
  action.sa_flags = SA_NODEFER;  // The jump leaves the signal mask as it is.
  sigaction(SIGBUS, &action, nullptr);
}

// The jump skips destructors, so nothing here may have one.
[[gnu::noinline]] bool guarded_copy(const u8* from, const Stripes& stripes, u8* out) {
  sigjmp_buf target;
  if (sigsetjmp(target, 0) != 0) {
    escape = nullptr;
    return false;
  }
  escape = &target;
  for (u64 i = 0; i < stripes.count; ++i) {
    std::memcpy(out + i * stripes.length, from + i * stripes.stride, stripes.length);
  }
  escape = nullptr;
  return true;
}

}  // namespace

bool copy_through_mapping(const Descriptor& file, const Path& path, const Stripes& stripes,
                          u8* out) {
  static std::once_flag once;
  std::call_once(once, catch_bus_errors);

  const u64 skip = stripes.offset % page_size();
  const u64 size = skip + stripes.span();
  void* mapping = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.number(),
                       static_cast<off_t>(stripes.offset - skip));
  if (mapping == MAP_FAILED) fail_errno("map it (--io read may work)", path);
  const bool copied = guarded_copy(static_cast<const u8*>(mapping) + skip, stripes, out);
  munmap(mapping, size);
  return copied;
}

}  // namespace unquant
