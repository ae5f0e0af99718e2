// A library for LD_PRELOAD that numbers the file operations under one folder, and spoils one.
//
//   FAULT_ROOT    the folder
//   FAULT_LOG     a file that gets a line for each operation: its name, then its path
//   FAULT_AT      the number, from 1, of the operation to spoil
//   FAULT_ACTION  an errno such as ENOSPC; `short`; or a signal such as SIGKILL or SIGSTOP
//   FAULT_PAGE    a page size to pretend, for which the process aborts on advice that overreaches

// Fortified and large-file headers would turn the names defined here into others.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "shim.h"

namespace {

using namespace shim;

struct Named {
  std::string_view name;
  int number;
};

constexpr std::array<Named, 4> errors{
    {{"ENOSPC", ENOSPC}, {"EDQUOT", EDQUOT}, {"EIO", EIO}, {"EINTR", EINTR}}};
constexpr std::array<Named, 4> signals{
    {{"SIGKILL", SIGKILL}, {"SIGSTOP", SIGSTOP}, {"SIGINT", SIGINT}, {"SIGTERM", SIGTERM}}};

void write_log(const char* operation, const Line& path) {
  // A raw system call, since open() leads back here.
  static const auto log = static_cast<int>(
      syscall(SYS_openat, AT_FDCWD, setting("FAULT_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0644));
  if (log >= 0) dprintf(log, "%s %s\n", operation, path.data());
}

enum class Fate : char { proceed, fail, shorten };

Fate next_fate(const char* operation, int descriptor, const char* name = "") {
  static std::atomic<long> count{0};
  const std::string_view root = setting("FAULT_ROOT");
  if (root.empty()) return Fate::proceed;
  const Line path = full_path(descriptor, name);
  if (!std::string_view(path.data()).starts_with(root)) return Fate::proceed;
  write_log(operation, path);
  if (++count != std::strtol(setting("FAULT_AT"), nullptr, 10)) return Fate::proceed;

  const std::string_view action = setting("FAULT_ACTION");
  for (const Named& error : errors) {
    if (action != error.name) continue;
    errno = error.number;
    return Fate::fail;
  }
  for (const Named& signal : signals) {
    if (action == signal.name) std::raise(signal.number);
  }
  return action == "short" ? Fate::shorten : Fate::proceed;
}

bool fails(const char* operation, int descriptor, const char* name = "") {
  return next_fate(operation, descriptor, name) == Fate::fail;
}

ssize_t transfer(const char* symbol, int file, auto* bytes, size_t size, off_t offset) {
  const Fate fate = next_fate(symbol, file);
  if (fate == Fate::fail) return -1;
  return real<ssize_t>(symbol, file, bytes, fate == Fate::shorten ? (size + 1) / 2 : size, offset);
}

}  // namespace

// The C library's declarations name their parameters with reserved words.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it loses sight of va_start.
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return fails("open", AT_FDCWD, path) ? -1 : real("open", path, flags, mode);
}

ssize_t pread(int file, void* bytes, size_t size, off_t offset) {
  return transfer("pread", file, bytes, size, offset);
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  return transfer("pwrite", file, bytes, size, offset);
}

int fsync(int file) { return fails("fsync", file) ? -1 : real("fsync", file); }

int sync_file_range(int file, off64_t offset, off64_t size, unsigned flags) {
  return fails("sync_file_range", file) ? -1 : real("sync_file_range", file, offset, size, flags);
}

// Linux frees the descriptor even when close() reports an error.
int close(int file) {
  const bool failed = fails("close", file);
  const int result = real("close", file);
  return failed ? -1 : result;
}

int rename(const char* from, const char* to) noexcept {
  return fails("rename", AT_FDCWD, from) ? -1 : real("rename", from, to);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return fails("mkdir", AT_FDCWD, path) ? -1 : real("mkdir", path, mode);
}

int rmdir(const char* path) noexcept {
  return fails("rmdir", AT_FDCWD, path) ? -1 : real("rmdir", path);
}

int unlink(const char* path) noexcept {
  return fails("unlink", AT_FDCWD, path) ? -1 : real("unlink", path);
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  return fails("unlinkat", folder, name) ? -1 : real("unlinkat", folder, name, flags);
}

int remove(const char* path) noexcept {
  return fails("remove", AT_FDCWD, path) ? -1 : real("remove", path);
}

#ifndef FAULTS_BESIDE_SANITIZER
long sysconf(int name) noexcept {
  const long page = name == _SC_PAGESIZE ? std::strtol(setting("FAULT_PAGE"), nullptr, 10) : 0;
  return page > 0 ? page : real<long>("sysconf", name);
}

// A kernel would round the length up, and so discard whatever shares the last page.
int madvise(void* start, size_t size, int advice) noexcept {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (advice == MADV_DONTNEED && (reinterpret_cast<std::uintptr_t>(start) | size) % page != 0)
    std::abort();
  return real("madvise", start, size, advice);
}
#endif

[[gnu::alias("open")]] int open64(const char* path, int flags, ...);
[[gnu::alias("pread")]] ssize_t pread64(int file, void* bytes, size_t size, off64_t offset);
[[gnu::alias("pwrite")]] ssize_t pwrite64(int file, const void* bytes, size_t size, off64_t offset);

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
