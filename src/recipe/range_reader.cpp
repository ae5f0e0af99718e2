#include "recipe/range_reader.h"

#include <algorithm>
#include <cstring>

namespace unquant {
namespace {

// Copying this much from the page cache costs about as much as ten system calls.
constexpr u64 small_tensor_bytes = 64 * KiB;

/// A small tensor is, and so is one whose stripes reach over most of it, as those of a strip do.
bool is_worth_keeping(const ByteRange& range) {
  const u64 span = (range.stripes.count - 1) * range.stripes.stride + range.stripes.length;
  return range.tensor->bytes <= small_tensor_bytes || span >= range.tensor->bytes / 2;
}

}  // namespace

void RangeReader::expect(std::span<const ByteRange> ranges) {
  wanted_.clear();
  u64 total = 0;
  for (const ByteRange& range : ranges) {
    if (range.stripes.count == 0 || !is_worth_keeping(range) ||
        total + range.tensor->bytes > budget_)
      continue;
    wanted_.push_back({range.tensor});
    total += range.tensor->bytes;
  }
  if (std::ranges::all_of(wanted_, [&](const Kept& each) { return find(each.tensor); })) return;

  kept_.clear();
  std::ranges::sort(wanted_, {}, [](const Kept& each) { return each.tensor->offset; });
  u8* bytes = kept_bytes_.reserve(total);
  u64 position = 0;
  for (auto next = wanted_.begin(); next != wanted_.end();) {
    const StoredTensor& first = *next->tensor;
    u64 length = 0;
    for (; next != wanted_.end() && next->tensor->file == first.file &&
           next->tensor->offset == first.offset + length;
         ++next) {
      next->position = position + length;
      length += next->tensor->bytes;
    }
    first.file->read(first.offset, {bytes + position, length});
    position += length;
  }
  std::swap(kept_, wanted_);
}

std::span<const u8> RangeReader::read(const ByteRange& range) {
  const auto& [offset, length, stride, count] = range.stripes;
  const u64 size = length * count;
  const Kept* kept = find(range.tensor);
  if (!kept) {
    range.tensor->file->read(range.stripes, scratch_.reserve(size));
    return {scratch_.data(), size};
  }
  const u8* from = kept_bytes_.data() + kept->position + (offset - range.tensor->offset);
  if (count == 1 || length == stride) return {from, size};
  u8* to = scratch_.reserve(size);
  for (u64 i = 0; i < count; ++i) std::memcpy(to + i * length, from + i * stride, length);
  return {to, size};
}

const RangeReader::Kept* RangeReader::find(const StoredTensor* tensor) const {
  const auto found = std::ranges::find(kept_, tensor, &Kept::tensor);
  return found == kept_.end() ? nullptr : &*found;
}

}  // namespace unquant
