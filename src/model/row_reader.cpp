#include "model/row_reader.h"

#include <algorithm>

namespace unquant {
namespace {

u64 forced_units(const DenseTensor& tensor, u64 rows) {
  const u64 row_length = tensor.shape.empty() ? 1 : tensor.shape.back();
  return checked_product({&rows, 1}, row_length).value_or(UINT64_MAX);
}

Piece slice_piece(const DenseTensor& tensor, u64 begin, u64 end, const ReadLimits& limits) {
  const Piece piece = fitting_piece(tensor.recipe, begin, end, limits.slice_bytes);
  if (limits.chunk_rows == 0) return piece;
  const Piece forced =
      first_piece(tensor.recipe, begin, end, forced_units(tensor, limits.chunk_rows));
  return forced.rect.size() > piece.rect.size() ? forced : piece;
}

u64 chunk_units(const View& view, const ReadLimits& limits) {
  if (limits.chunk_rows > 0) return forced_units(*view.tensor, limits.chunk_rows);
  const Recipe& recipe = view.tensor->recipe;
  const u64 width = dtype_width(view.output.dtype);
  u64 units = limits.tile_bytes / width;
  if (recipe.transposed) {
    // A cache line holds 128 nibbles of a stored row, but only 16 of its words.
    const u64 rows = recipe.load_addresses ? strip_rows : 4 * strip_rows;
    units = std::max(units, rows * dense_row_length(recipe));
  }
  return std::min(units, limits.chunk_bytes / width);
}

}  // namespace

u64 ReadLimits::task_end(const View& view, u64 begin) const {
  const DenseTensor& tensor = *view.tensor;
  // A transposed strip costs a read for each stored row, so it is as wide as memory allows.
  if (tensor.recipe.transposed)
    return begin + slice_piece(tensor, begin, tensor.units(), *this).rect.size();
  const u64 limit = std::max(task_units, forced_units(tensor, chunk_rows));
  return begin + first_piece(tensor.recipe, begin, tensor.units(), limit).rect.size();
}

std::optional<Chunk> RowReader::next(const TaskSource& source) {
  try {
    while (pending_.size() < decoder_->depth()) {
      if (task_.begin == task_.end) {
        const std::optional<Task> task = source();
        if (!task) break;
        task_ = *task;
        slice_end_ = task_.begin;
      }
      if (task_.view.verbatim) return copy_chunk();
      if (task_.begin == slice_end_) load_next_slice();
      submit_chunk();
    }
  } catch (const Error&) {
    task_.begin = task_.end;
    throw;
  }
  if (pending_.empty()) return std::nullopt;
  Chunk chunk = pending_.front();
  pending_.pop_front();
  const Decoded decoded = decoder_->collect();
  chunk.bytes = decoded.bytes;
  chunk.anomalies += decoded.anomalies;
  return chunk;
}

Task RowReader::take(u64 units) {
  Task part = task_;
  part.end = task_.begin += units;
  return part;
}

Chunk RowReader::copy_chunk() {
  const StoredTensor& stored = task_.view.tensor->recipe.codes();
  const u64 width = dtype_width(stored.dtype);
  const Task part = take(std::min(task_.end - task_.begin, chunk_units(task_.view, limits_)));
  const u64 size = (part.end - part.begin) * width;
  const std::span<u8> bytes(copied_.reserve(size), size);
  stored.file->read(stored.offset + part.begin * width, bytes);
  if (task_.begin == task_.end) drop_behind(part.begin * width, size);
  return {part, bytes, {}};
}

void RowReader::load_next_slice() {
  const DenseTensor& tensor = *task_.view.tensor;
  const Recipe& recipe = tensor.recipe;
  const Piece piece = slice_piece(tensor, task_.begin, task_.end, limits_);
  loaded_ = load_slice(tensor, piece, *decoder_);
  slice_end_ = task_.begin + piece.rect.size();

  if (!limits_.drop_cache) return;
  // Strips each take a little of every page, so a transposed matrix goes when its last is in.
  const u64 unit = recipe.transposed ? recipe.rows * recipe.columns : 1;
  const auto offset_of = [&](u64 position) {
    const double share =
        static_cast<double>(round_down(position, unit)) / static_cast<double>(tensor.units());
    return static_cast<u64>(share * static_cast<double>(recipe.codes().bytes));
  };
  drop_behind(offset_of(task_.begin), offset_of(slice_end_) - offset_of(task_.begin));
  if (slice_end_ < tensor.units()) return;
  for (const StoredTensor* part : std::span(recipe.parts).subspan(1))
    part->file->release(part->offset, std::max<u64>(part->bytes, 1));
}

void RowReader::submit_chunk() {
  Rect rect = first_piece(task_.view.tensor->recipe, task_.begin, slice_end_,
                          chunk_units(task_.view, limits_))
                  .rect;
  rect.row -= loaded_.row;
  rect.column -= loaded_.column;
  decoder_->submit(loaded_.slice, rect, task_.view.output);
  pending_.push_back(
      {take(rect.size()), {}, {.zero_scales = std::exchange(loaded_.zero_scales, 0)}});
}

void RowReader::drop_behind(u64 offset, u64 length) const {
  if (!limits_.drop_cache || length == 0) return;
  // The kernel keeps a large page that is only partly in the range, so ranges overlap.
  const u64 overlap = std::min(offset, 8 * MiB);
  const StoredTensor& stored = task_.view.tensor->recipe.codes();
  stored.file->release(stored.offset + offset - overlap, length + overlap);
}

}  // namespace unquant
