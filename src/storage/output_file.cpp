#include "storage/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/finding.h"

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
  const u64 before = written_.fetch_add(bytes.size(), std::memory_order_relaxed);
  // An object store may take a flush for the end of the file.
  if (medium_ == Medium::mount) return;
  const u64 window = durable_ ? durable_window : lazy_window;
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
  const bool unwritten = medium_ == Medium::mount && written_ == 0;
  if (!(unwritten ? file_.close_unwritten() : file_.close())) fail_late();
}

void OutputFile::fail_late() const {
  if (errno == ESTALE) errno = ENOENT;
  if (errno == ENOENT) fail_errno("finish it", path_);
  fail(Code::disk_full, {path_.string()},
       "the data did not reach the disk: {}; it may be full, over quota or failing",
       std::generic_category().message(errno));
}

namespace {

/// Copies bytes that only a device will read. Ordinary stores would first fetch each line that they
/// overwrite, which takes longer than decoding it. Arm's processors avoid that by themselves.
void copy_past_cache(u8* to, std::span<const u8> bytes) {
  u64 done = 0;
#ifdef __SSE2__
  constexpr u64 line = 64;
  done = std::min<u64>(-reinterpret_cast<uintptr_t>(to) % line, bytes.size());
  std::memcpy(to, bytes.data(), done);
  for (; done + line <= bytes.size(); done += line) {
    for (u64 at = done; at < done + line; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes[at])));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, bytes.data() + done, bytes.size() - done);
}

}  // namespace

BlockPool::BlockPool(u64 block_bytes, u64 blocks) : block_bytes_(block_bytes) {
  add_blocks(blocks);
}

void BlockPool::add_blocks(u64 count) {
  u8* memory = memory_.emplace_back().reserve(block_bytes_ * count);
  // The block that was freed last is used next, while it is still in cache.
  for (u64 i = count; i > 0; --i) free_.push_back(memory + (i - 1) * block_bytes_);
}

GatheredFile::GatheredFile(OutputFile& file, u64 size, BlockPool& pool, u64 writers, bool in_order)
    : file_(file),
      size_(size),
      pool_(pool),
      in_order_(in_order),
      last_((size - 1) / pool.block_bytes_) {
  writers_->start(std::min(writers, last_), [this] { write_until_closed(); });
}

GatheredFile::~GatheredFile() {
  Lock lock(pool_.mutex_);
  closed_ = true;
  for (const auto& [index, block] : blocks_) pool_.free_.push_back(block.bytes);
  pool_.full_ -= full_.size();
  pool_.changed_.notify_all();
  lock.unlock();
  writers_.reset();
}

void GatheredFile::put(u64 offset, std::span<const u8> bytes) {
  Lock lock(pool_.mutex_);
  while (!bytes.empty()) {
    const u64 start = offset % pool_.block_bytes_;
    const u64 count = std::min<u64>(bytes.size(), pool_.block_bytes_ - start);
    const u64 index = offset / pool_.block_bytes_;
    Block& block = block_at(index, lock);
    lock.unlock();
    if (file_.is_direct()) {
      copy_past_cache(block.bytes + start, bytes.first(count));
    } else {
      std::memcpy(block.bytes + start, bytes.data(), count);
    }
    lock.lock();
    offset += count;
    bytes = bytes.subspan(count);

    block.missing -= count;
    if (block.missing > 0 || index == last_) continue;
    mark_full(index);
    while (writers_->started() == 0 && writing_ == 0 && can_write()) write_next(lock);
    notify_unlocked(pool_.changed_, lock);
  }
  if (failure_) std::rethrow_exception(failure_);
}

GatheredFile::Block& GatheredFile::block_at(u64 index, Lock& lock) {
  while (!blocks_.contains(index)) {
    wait_until(pool_.changed_, lock, [&] {
      const bool waits_in_vain = !in_order_ && pool_.full_ == 0;
      return blocks_.contains(index) || !pool_.free_.empty() || waits_in_vain || failure_;
    });
    if (failure_) std::rethrow_exception(failure_);
    if (blocks_.contains(index)) break;
    if (pool_.free_.empty()) pool_.add_blocks(1);
    const u64 next = in_order_ ? begun_ + blocks_.size() : index;
    const u64 rest = size_ - next * pool_.block_bytes_;
    blocks_.emplace(next, Block{pool_.free_.back(), std::min(rest, pool_.block_bytes_)});
    pool_.free_.pop_back();
    notify_unlocked(pool_.changed_, lock);
  }
  return blocks_.at(index);
}

void GatheredFile::mark_full(u64 index) {
  full_.insert(index);
  ++pool_.full_;
}

void GatheredFile::flush() {
  Lock lock(pool_.mutex_);
  // A signal does not end this wait, because the file is whole but for these few writes.
  pool_.changed_.wait(lock, [&] { return (begun_ == last_ && writing_ == 0) || failure_; });
  if (!failure_) {
    mark_full(last_);
    write_next(lock);
  }
  if (failure_) std::rethrow_exception(failure_);
}

bool GatheredFile::can_write() const {
  return !full_.empty() && (!in_order_ || *full_.begin() == begun_) && !failure_;
}

void GatheredFile::write_next(Lock& lock) {
  const u64 index = full_.extract(full_.begin()).value();
  u8* bytes = blocks_.extract(index).mapped().bytes;
  const u64 offset = index * pool_.block_bytes_;
  ++begun_;
  ++writing_;
  lock.unlock();
  std::exception_ptr failure;
  try {
    file_.write(offset, {bytes, std::min(pool_.block_bytes_, size_ - offset)});
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  if (!failure_) failure_ = failure;
  --writing_;
  --pool_.full_;
  pool_.free_.push_back(bytes);
  notify_unlocked(pool_.changed_, lock);
}

void GatheredFile::write_until_closed() {
  Lock lock(pool_.mutex_);
  while (true) {
    pool_.changed_.wait(lock, [&] { return closed_ || can_write(); });
    if (closed_) return;
    write_next(lock);
  }
}

}  // namespace unquant
