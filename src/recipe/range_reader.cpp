#include "recipe/range_reader.h"

#include <cstring>

namespace unquant {

Window RangeReader::find(const ByteRange& range) const {
  return batch_ ? batch_->find(range.tensor->file, range.stripes) : Window{};
}

void RangeReader::copy(const ByteRange& range, u8* out) const {
  const Window window = find(range);
  if (!window.data) return range.tensor->file->read(range.stripes, out);
  const u64 length = range.stripes.length;
  for (u64 i = 0; i < range.stripes.count; ++i)
    std::memcpy(out + i * length, window.data + i * window.pitch, length);
}

std::span<const u8> RangeReader::read(const ByteRange& range) {
  const u64 size = range.stripes.bytes();
  const Window window = find(range);
  if (window.data && (range.stripes.count == 1 || window.pitch == range.stripes.length))
    return {window.data, size};
  copy(range, scratch_.reserve(size));
  return {scratch_.data(), size};
}

}  // namespace unquant
