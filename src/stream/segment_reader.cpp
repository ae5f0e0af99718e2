#include "stream/segment_reader.h"

#include <algorithm>

namespace unquant {

void SegmentReader::start(const Task& task, const Segment& segment, Interval range) {
  view_ = task.view.unmerged();
  stored_.use(task.batch);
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
  const u64 begin = range_.begin;
  range_.begin += std::min(range_.size(), limits_.chunk_units(view_, *recipe_));
  return stored_.read(plain_bytes(recipe_->codes(), {begin, range_.begin}));
}

void SegmentReader::load_next_slice() {
  const Recipe& recipe = *recipe_;
  const Codes codes =
      leaves_codes_in_place(recipe, stored_, *decoder_) ? Codes::in_place : Codes::copied;
  const Region region = limits_.slice_region(view_, recipe, range_, codes);
  loaded_ = load_slice(view_.tensor->name, recipe, region, stored_, rows_, *decoder_);
  slice_end_ = range_.begin + region.rect.size();
}

}  // namespace unquant
