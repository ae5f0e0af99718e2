#include "io/gathered_file.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <system_error>

#include "core/waiting.h"

namespace unquant {
namespace {

/// For bytes that only a device will read. Ordinary stores would first fetch each line that they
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
  u8* memory = memory_.reserve(block_bytes * blocks);
  // The block that was freed last is used next, while it is still in cache.
  for (u64 i = blocks; i > 0; --i) free_.push_back(memory + (i - 1) * block_bytes);
}

GatheredFile::GatheredFile(OutputFile& file, u64 size, BlockPool& pool, u64 writers)
    : file_(file), size_(size), pool_(pool), last_((size - 1) / pool.block_bytes_) {
  try {
    while (writers_.size() < std::min(writers, last_))
      writers_.emplace_back([this] { write_until_closed(); });
  } catch (const std::system_error&) {
    // A limit on processes or memory: fewer will do.
  }
}

GatheredFile::~GatheredFile() {
  Lock lock(pool_.mutex_);
  closed_ = true;
  for (const Block& block : blocks_) pool_.free_.push_back(block.bytes);
  pool_.changed_.notify_all();
  lock.unlock();
  writers_.clear();
}

void GatheredFile::put(u64 offset, std::span<const u8> bytes) {
  Lock lock(pool_.mutex_);
  while (!bytes.empty()) {
    const u64 start = offset % pool_.block_bytes_;
    const u64 count = std::min<u64>(bytes.size(), pool_.block_bytes_ - start);
    Block& block = block_at(offset / pool_.block_bytes_, lock);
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
    if (block.missing > 0) continue;
    while (writers_.empty() && writing_ == 0 && can_write()) write_next(lock);
    pool_.changed_.notify_all();
  }
  if (failure_) std::rethrow_exception(failure_);
}

GatheredFile::Block& GatheredFile::block_at(u64 index, Lock& lock) {
  const auto taken = [&] { return next_ + blocks_.size(); };
  while (index >= taken()) {
    wait_until(pool_.changed_, lock,
               [&] { return index < taken() || !pool_.free_.empty() || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    if (index < taken()) break;
    const u64 rest = size_ - taken() * pool_.block_bytes_;
    blocks_.push_back({pool_.free_.back(), std::min(rest, pool_.block_bytes_)});
    pool_.free_.pop_back();
    pool_.changed_.notify_all();
  }
  return blocks_[index - next_];
}

void GatheredFile::flush() {
  Lock lock(pool_.mutex_);
  // Not a wait that a signal ends: the file is whole but for these few writes.
  pool_.changed_.wait(lock, [&] { return (next_ == last_ && writing_ == 0) || failure_; });
  if (!failure_) write_next(lock);
  if (failure_) std::rethrow_exception(failure_);
}

bool GatheredFile::can_write() const {
  return next_ < last_ && !blocks_.empty() && blocks_.front().missing == 0 && !failure_;
}

void GatheredFile::write_next(Lock& lock) {
  u8* bytes = blocks_.front().bytes;
  const u64 offset = next_++ * pool_.block_bytes_;
  blocks_.pop_front();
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
  pool_.free_.push_back(bytes);
  pool_.changed_.notify_all();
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
