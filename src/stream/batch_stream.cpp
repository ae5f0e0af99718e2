#include "stream/batch_stream.h"

#include <algorithm>

namespace unquant {

BatchStream::Entry* BatchStream::current() {
  const auto found = std::ranges::find(entries_, false, &Entry::passed);
  return found == entries_.end() ? extend() : &*found;
}

bool BatchStream::ended() const {
  return !list_ && unopened_ == lists_.size() && std::ranges::all_of(entries_, &Entry::passed);
}

BatchStream::Entry* BatchStream::next_to_read() {
  u64 ahead = 0;
  for (Entry& entry : entries_) {
    if (entry.batch.has_unclaimed_reads()) return &entry;
    // The current batch does not count, so that the next is read however large this one is.
    if (!entry.passed && &entry != current()) ahead += entry.bytes;
  }
  constexpr size_t most_batches = 256;  // Keeps these searches short.
  return ahead < budget_.fetch.ahead_bytes && entries_.size() < most_batches ? extend() : nullptr;
}

void BatchStream::collect() {
  entries_.remove_if([&](const Entry& entry) {
    if (!entry.passed || entry.users > 0) return false;
    used_.erase(entry.start);
    return true;
  });
}

BatchStream::Entry* BatchStream::extend() {
  if (!list_) {
    if (unopened_ == lists_.size()) return nullptr;
    list_ = unopened_++;
    planned_ = {};
  }
  const ViewList& list = lists_[*list_];
  if (!next_)
    next_ = plan_batch(list, planned_, budget_.read, budget_.fetch.batch_bytes, memory_bytes_);
  u8* start = nullptr;
  if (next_->layout.bytes > 0) {
    start = allocate(next_->layout.bytes);
    if (!start) return nullptr;
  }
  Entry& entry = entries_.emplace_back(*list_, std::move(*next_), start, budget_.fetch);
  next_.reset();
  planned_ = entry.end;
  if (planned_.item == list.size()) list_.reset();
  return &entry;
}

/// The first gap that fits, so that the same few pages are used again and again.
u8* BatchStream::allocate(u64 bytes) {
  u8* start = memory_.reserve(memory_bytes_);
  for (const auto& [taken, size] : used_) {
    if (static_cast<u64>(taken - start) >= bytes) break;
    start = taken + size;
  }
  if (bytes > memory_bytes_ - static_cast<u64>(start - memory_.data())) return nullptr;
  used_.emplace(start, bytes);
  return start;
}

}  // namespace unquant
