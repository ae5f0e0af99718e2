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

Rect SegmentReader::take_rect(u64 most) {
  if (range_.begin == slice_end_) load_next_slice();
  most = std::min(most, limits_.chunk_units(view_, *recipe_));
  Rect rect = first_region(*recipe_, range_.begin, slice_end_, most).rect;
  rect.row -= loaded_.row;
  rect.column -= loaded_.column;
  range_.begin += rect.size();
  return rect;
}

SegmentReader::Submitted SegmentReader::submit() {
  const Rect rect = take_rect(UINT64_MAX);
  decoder_->submit(loaded_.slice, rect, view_.output);
  return {rect.size(), std::exchange(loaded_.zero_scales, 0)};
}

SegmentReader::Placed SegmentReader::place(u64 most, u8* out, u64 pitch) {
  const Rect rect = take_rect(most);
  Anomalies seen = decoder_->decode_into(loaded_.slice, rect, view_.output, out, pitch);
  seen.zero_scales += std::exchange(loaded_.zero_scales, 0);
  return {rect.size(), seen};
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
