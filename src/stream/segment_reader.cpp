#include "stream/segment_reader.h"

#include <algorithm>

namespace unquant {

void SegmentReader::start(const View& view, const Segment& segment, Interval range) {
  view_ = view;
  recipe_ = &segment.recipe;
  range_ = {segment.first + range.begin, segment.first + range.end};
  slice_end_ = range_.begin;
}

SegmentReader::Submitted SegmentReader::submit() {
  if (range_.begin == slice_end_) load_next_slice();
  Rect rect =
      first_region(*recipe_, range_.begin, slice_end_, limits_.chunk_units(view_, *recipe_)).rect;
  rect.row -= loaded_.row;
  rect.column -= loaded_.column;
  decoder_->submit(loaded_.slice, rect, view_.output);
  range_.begin += rect.size();
  return {rect.size(), std::exchange(loaded_.zero_scales, 0)};
}

std::span<const u8> SegmentReader::copy() {
  const StoredTensor& stored = recipe_->codes();
  const u64 width = dtype_width(stored.dtype);
  const u64 offset = range_.begin * width;
  const u64 size = std::min(range_.size(), limits_.chunk_units(view_, *recipe_)) * width;
  const std::span<u8> bytes(copied_.reserve(size), size);
  stored.file->read(stored.offset + offset, bytes);
  range_.begin += size / width;
  if (!has_more()) drop_behind(offset, size);
  return bytes;
}

void SegmentReader::load_next_slice() {
  const Recipe& recipe = *recipe_;
  const Region region = limits_.slice_region(view_, recipe, range_);
  loaded_ = load_slice(view_.tensor->name, recipe, region, parameters_, *decoder_);
  slice_end_ = range_.begin + region.rect.size();

  if (!limits_.drop_cache) return;
  // A strip takes a little of every page of its matrix, so those pages go only with the last strip.
  const u64 unit = recipe.transposed ? recipe.rows * recipe.columns : 1;
  const auto offset_of = [&](u64 position) {
    const double share =
        static_cast<double>(round_down(position, unit)) / static_cast<double>(recipe.units());
    return static_cast<u64>(share * static_cast<double>(recipe.codes().bytes));
  };
  drop_behind(offset_of(range_.begin), offset_of(slice_end_) - offset_of(range_.begin));
  if (slice_end_ < recipe.units()) return;
  for (const StoredTensor* part : std::span(recipe.parts).subspan(1))
    part->file->release(part->offset, std::max<u64>(part->bytes, 1));
}

void SegmentReader::drop_behind(u64 offset, u64 length) const {
  if (!limits_.drop_cache || length == 0) return;
  // The kernel keeps a large page that is only partly in the range, so ranges overlap.
  const u64 overlap = std::min(offset, 8 * MiB);
  const StoredTensor& stored = recipe_->codes();
  stored.file->release(stored.offset + offset - overlap, length + overlap);
}

}  // namespace unquant
