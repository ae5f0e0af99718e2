// A library for LD_PRELOAD that makes one folder behave as a mounted object store.
//
//   MOUNT_ROOT  the folder
//   MOUNT_KIND  a name from the table below
//
// What any of these mounts would refuse or do at great cost aborts the process, so that a test
// cannot pass by recovering from it: writing out of order or after fsync, opening an old file for
// writing, truncating, allocating, linking, and renaming a folder.

// Fortified and large-file headers would turn the names defined here into others.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>

#include "shim.h"

namespace {

using namespace shim;

/// Each number is the errno of a refusal, or 0.
struct Rules {
  std::string_view kind;
  int rename = 0;
  int remove = 0;
  int remove_while_written = 0;
  int sync_unwritten = 0;  ///< A folder, or a file that is open for reading.
};

constexpr std::array<Rules, 5> all_rules{{
    {.kind = "gcsfuse"},
    {.kind = "rclone", .sync_unwritten = ENOSYS},
    {.kind = "databricks", .sync_unwritten = EOPNOTSUPP},
    {.kind = "mountpoint", .rename = ENOSYS, .remove_while_written = EPERM},
    {.kind = "mountpoint-no-delete", .rename = ENOSYS, .remove = EPERM},
}};

const Rules& rules() {
  for (const Rules& rules : all_rules) {
    if (rules.kind == setting("MOUNT_KIND")) return rules;
  }
  std::abort();
}

/// Whether the path, or with no name the descriptor, leads to the mount.
bool is_mounted(int descriptor, const char* name = "") {
  const int error = errno;
  const std::string_view root = setting("MOUNT_ROOT");
  const Line path = full_path(descriptor, name);
  Line resolved{};
  const std::string_view found =
      realpath(path.data(), resolved.data()) ? resolved.data() : path.data();
  errno = error;
  return !root.empty() && found.starts_with(root) &&
         (found.size() == root.size() || found[root.size()] == '/');
}

void forbid(bool happens, const char* what, int descriptor, const char* name = "") {
  if (!happens || !is_mounted(descriptor, name)) return;
  dprintf(STDERR_FILENO, "a mount forbids %s: %s\n", what, full_path(descriptor, name).data());
  std::abort();
}

int refuse(int error) {
  errno = error;
  return -1;
}

/// By descriptor.
std::atomic<bool>& has_ended(int file) {
  static std::array<std::atomic<bool>, 4096> ended;
  return ended[static_cast<size_t>(file) % ended.size()];
}

/// With no offset, the write goes to the descriptor's position.
void check_write(int file, off_t offset = -1) {
  if (!is_mounted(file)) return;
  if (offset < 0) offset = lseek(file, 0, SEEK_CUR);
  struct stat status {};
  fstat(file, &status);
  forbid(offset != status.st_size, "writing out of order", file);
  forbid(has_ended(file), "writing after fsync", file);
}

/// A writer holds a lock, which other processes see, and which ends when it is killed.
bool is_being_written(const char* path) {
  const int file = real("open", path, O_RDONLY | O_NONBLOCK);
  if (file < 0) return false;
  const bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
  real("close", file);
  return locked;
}

int refusal_to_remove(int folder, const char* name) {
  const Line path = full_path(folder, name);
  struct stat status {};
  if (!is_mounted(folder, name) || lstat(path.data(), &status) != 0 || S_ISDIR(status.st_mode))
    return 0;
  if (rules().remove != 0) return rules().remove;
  return is_being_written(path.data()) ? rules().remove_while_written : 0;
}

int with_new_inode(int result, auto* status, int descriptor, const char* name = "") {
  static std::atomic<ino_t> count{0};
  if (result == 0 && is_mounted(descriptor, name)) status->st_ino = ++count;
  return result;
}

int as_fuse(int result, auto* status, const char* path) {
  if (result == 0 && is_mounted(AT_FDCWD, path)) status->f_type = 0x6573'5546;
  return result;
}

/// 2^64 bytes, which is 0 to arithmetic that overflows.
int as_boundless(int result, auto* status, const char* path) {
  if (result != 0 || !is_mounted(AT_FDCWD, path)) return result;
  status->f_blocks = status->f_bfree = status->f_bavail = fsblkcnt_t{1} << 54;
  status->f_frsize = 1024;
  return 0;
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
  const bool writes = (flags & O_ACCMODE) != O_RDONLY;
  const int how = flags & (O_ACCMODE | O_CREAT | O_EXCL | O_TRUNC | O_APPEND | O_DIRECT);
  forbid(writes && how != (O_WRONLY | O_CREAT | O_EXCL), "opening but to create", AT_FDCWD, path);
  const int file = real("open", path, flags, mode);
  if (file >= 0 && writes && is_mounted(file)) {
    has_ended(file) = false;
    flock(file, LOCK_EX);
  }
  return file;
}

ssize_t write(int file, const void* bytes, size_t size) {
  check_write(file);
  return real<ssize_t>("write", file, bytes, size);
}

ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  check_write(file, offset);
  return real<ssize_t>("pwrite", file, bytes, size, offset);
}

ssize_t pwritev(int file, const iovec* pieces, int count, off_t offset) {
  check_write(file, offset);
  return real<ssize_t>("pwritev", file, pieces, count, offset);
}

int fsync(int file) {
  if (is_mounted(file)) {
    const bool written = (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
    if (!written && rules().sync_unwritten != 0) return refuse(rules().sync_unwritten);
    has_ended(file) = true;
  }
  return real("fsync", file);
}

int ftruncate(int file, off_t size) noexcept {
  forbid(true, "truncating", file);
  return real("ftruncate", file, size);
}

int fallocate(int file, int mode, off_t offset, off_t size) {
  forbid(true, "allocating", file);
  return real("fallocate", file, mode, offset, size);
}

int link(const char* from, const char* to) noexcept {
  forbid(true, "linking", AT_FDCWD, to);
  return real("link", from, to);
}

int rename(const char* from, const char* to) noexcept {
  struct stat status {};
  forbid(lstat(from, &status) == 0 && S_ISDIR(status.st_mode), "renaming a folder", AT_FDCWD, from);
  if (is_mounted(AT_FDCWD, from) && rules().rename != 0) return refuse(rules().rename);
  return real("rename", from, to);
}

int unlink(const char* path) noexcept {
  const int error = refusal_to_remove(AT_FDCWD, path);
  return error != 0 ? refuse(error) : real("unlink", path);
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  const int error = refusal_to_remove(folder, name);
  return error != 0 ? refuse(error) : real("unlinkat", folder, name, flags);
}

int remove(const char* path) noexcept {
  const int error = refusal_to_remove(AT_FDCWD, path);
  return error != 0 ? refuse(error) : real("remove", path);
}

int stat(const char* path, struct stat* status) noexcept {
  return with_new_inode(real("stat", path, status), status, AT_FDCWD, path);
}

int lstat(const char* path, struct stat* status) noexcept {
  return with_new_inode(real("lstat", path, status), status, AT_FDCWD, path);
}

int fstat(int file, struct stat* status) noexcept {
  return with_new_inode(real("fstat", file, status), status, file);
}

int statfs(const char* path, struct statfs* status) noexcept {
  return as_fuse(real("statfs", path, status), status, path);
}

int statvfs(const char* path, struct statvfs* status) noexcept {
  return as_boundless(real("statvfs", path, status), status, path);
}

// The large-file names, whose types have the same layout on a 64-bit machine.
int stat64(const char* path, struct stat64* status) noexcept {
  return with_new_inode(real("stat64", path, status), status, AT_FDCWD, path);
}

int lstat64(const char* path, struct stat64* status) noexcept {
  return with_new_inode(real("lstat64", path, status), status, AT_FDCWD, path);
}

int fstat64(int file, struct stat64* status) noexcept {
  return with_new_inode(real("fstat64", file, status), status, file);
}

int statfs64(const char* path, struct statfs64* status) noexcept {
  return as_fuse(real("statfs64", path, status), status, path);
}

int statvfs64(const char* path, struct statvfs64* status) noexcept {
  return as_boundless(real("statvfs64", path, status), status, path);
}

[[gnu::alias("open")]] int open64(const char* path, int flags, ...);
[[gnu::alias("pwrite")]] ssize_t pwrite64(int file, const void* bytes, size_t size, off64_t offset);
[[gnu::alias("pwritev")]] ssize_t pwritev64(int file, const iovec* pieces, int count,
                                            off64_t offset);
[[gnu::alias("ftruncate")]] int ftruncate64(int file, off64_t size) noexcept;
[[gnu::alias("fallocate")]] int fallocate64(int file, int mode, off64_t offset, off64_t size);

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
