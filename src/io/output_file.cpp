#include "io/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>

#include "core/finding.h"

namespace unquant {
namespace {

// At most two windows of a file are dirty or on their way to the disk.
constexpr u64 durable_window = 16 * MiB;
constexpr u64 lazy_window = 256 * MiB;

}  // namespace

OutputFile::OutputFile(Path path, Medium medium, bool durable, u32 permissions)
    : path_(std::move(path)),
      medium_(medium),
      durable_(durable),
      file_(Descriptor::open(path_, O_WRONLY | O_CREAT | O_EXCL, permissions)) {
  if (!file_.valid()) fail_errno("create it", path_);
}

void OutputFile::go_direct(u64 size) {
  // Direct writes into reserved space run side by side; those that grow the file take turns. A
  // refusal only costs speed, and a full disk fails the writes.
  retry([&] { return fallocate(file_.number(), 0, 0, static_cast<off_t>(size)); });
  set_direct(true);
}

void OutputFile::set_direct(bool direct) {
  direct_ = fcntl(file_.number(), F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
}

void OutputFile::write(u64 offset, std::span<const u8> bytes) {
  if (direct_) {
    const u64 whole = round_down(bytes.size(), sector_bytes);
    write_all(offset, bytes.first(whole));
    if (whole == bytes.size()) return;
    set_direct(false);
    return write_all(offset + whole, bytes.subspan(whole));
  }
  write_all(offset, bytes);
  // An object store may take a flush for the end of the file.
  if (medium_ == Medium::mount) return;
  const u64 window = durable_ ? durable_window : lazy_window;
  const u64 before = written_.fetch_add(bytes.size(), std::memory_order_relaxed);
  if (before / window != (before + bytes.size()) / window) write_behind();
}

void OutputFile::write_all(u64 offset, std::span<const u8> bytes) {
  for (u64 done = 0; done < bytes.size();) {
    const bool direct = direct_;
    const ssize_t put = retry([&] {
      return pwrite(file_.number(), bytes.data() + done, bytes.size() - done,
                    static_cast<off_t>(offset + done));
    });
    // Some file systems accept the flag, and then refuse the writes.
    if (put < 0 && errno == EINVAL && direct) {
      set_direct(false);
      continue;
    }
    if (put == 0) errno = ENOSPC;
    if (put <= 0) fail_errno("write it", path_);
    done += static_cast<u64>(put);
  }
}

/// Waits for the last window, starts this one, and drops the pages that are clean by now.
void OutputFile::write_behind() {
  const int result = retry([&] {
    return sync_file_range(file_.number(), 0, 0,
                           SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE);
  });
  // Waiting consumes a write-back error, so that fsync would not report it again.
  const bool unavailable =
      errno == ENOSYS || errno == EINVAL || errno == EOPNOTSUPP || errno == EPERM;
  if (result != 0 && !unavailable) fail_late();
  posix_fadvise(file_.number(), 0, 0, POSIX_FADV_DONTNEED);
}

void OutputFile::finish() {
  if (durable_) {
    if (retry([&] { return fsync(file_.number()); }) != 0) fail_late();
    posix_fadvise(file_.number(), 0, 0, POSIX_FADV_DONTNEED);
  }
  if (!file_.close()) fail_late();
}

void OutputFile::fail_late() const {
  if (errno == ESTALE) errno = ENOENT;
  if (errno == ENOENT) fail_errno("finish it", path_);
  fail(Code::disk_full, {path_.string()},
       "the data did not reach the disk: {}; it may be full, over quota or failing",
       std::generic_category().message(errno));
}

}  // namespace unquant
