#include "engine/encode/encoder.h"

#include "base/text.h"
#include "base/threads.h"
#include "engine/encode/scales.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "tensor/grids.h"
#include "tensor/slice_loader.h"

namespace unquant::encode {
namespace {

/// Whether encoding writes every bit of a piece's codes. Padding is taken over from the reference,
/// and so are the blocks that have not changed.
bool is_made_anew(const Recipe& recipe, const Piece& piece) {
  return recipe.quantized() && recipe.coding.packing != Packing::blocks &&
         8 * piece.codes.size() == recipe.coding.bits * piece.rect.size();
}

Rows<const u8> for_reading(Rows<u8> rows) { return {rows.data, rows.pitch}; }

}  // namespace

void Settled::read_old_scales(const Encoding& weight, const Tiling& tiling, const Batch* batch) {
  RangeReader reference;
  reference.use(batch);
  if (weight.global_scale()) old_globals = read_global_scales(weight, reference);
  if (!tiling.groups_span_pieces()) return;
  const StoredTensor& tensor = *weight.scales()->tensor;
  old_scales.resize(tensor.bytes);
  reference.copy(tensor_bytes(tensor, {0, tensor.bytes}), old_scales.data());
}

float Settled::old_global(u64 index) const {
  return old_globals.empty() ? 1 : old_globals[old_globals.size() == 1 ? 0 : index];
}

GlobalScales Settled::global_scales(u64 index) const {
  const float before = old_global(index);
  return {before, new_globals.empty() ? before : new_globals[new_globals.size() == 1 ? 0 : index]};
}

Encoder::Encoder(const Policy& policy)
    : kernels_(kernels_for(simd_name())), policy_(policy), gatherer_(policy) {}

void Encoder::load(const Visit& visit, PieceBytes& bytes) {
  const Recipe& recipe = visit.weight.recipe();
  const Piece& piece = visit.strip.piece;
  reference_.use(visit.reference);
  if (piece.scales.size() > 0) {
    reference_.copy(tensor_bytes(*visit.weight.scales()->tensor, piece.scales),
                    bytes.scales.reserve(piece.scales.size() + code_padding));
  }

  const ByteRange codes = tensor_bytes(recipe.codes(), piece.codes);
  u8* own = bytes.codes.reserve(piece.codes.size() + code_padding);
  if (!visit.weight.has_reference) return;
  const bool stays_apart = !recipe.transposed && is_made_anew(recipe, piece);
  bytes.old_codes = stays_apart ? reference_.find(codes).data : nullptr;
  if (bytes.old_codes) return;
  // Old codes that lie apart from the new ones need not be set aside tile by tile.
  u8* old = stays_apart ? old_piece_.reserve(piece.codes.size() + code_padding) : own;
  reference_.copy(codes, old);
  bytes.old_codes = old;
}

void Encoder::for_each_tile(const Visit& visit, PieceBytes& bytes, const auto& action) {
  check_interrupt();
  visit_ = &visit;
  bytes_ = &bytes;
  const Rect& strip = visit.strip.rect;
  if (strip.size() == 0) return;

  const u64 width = dtype_width(weight().dtype);
  const u64 tile_rows = visit.tiling.tile_rows();
  const Rows<const u8> values =
      gatherer_.gather(weight(), visit.area(), visit.reader, visit.values);
  for (u64 row = 0; row < strip.rows; row += tile_rows) {
    const Rect rect{strip.row + row, strip.column, std::min(tile_rows, strip.rows - row),
                    strip.columns};
    if (!weight().recipe().transposed) {
      action(rect, Rows<const u8>{values[row], values.pitch});
      continue;
    }
    const Rows<u8> transposed{transposed_.reserve(rect.size() * width), rect.columns * width};
    kernels_.transpose(width, {values.data + row * width, values.pitch}, rect.columns, rect.rows,
                       transposed);
    action(rect, for_reading(transposed));
  }
}

u64 Encoder::offset_of(const Rect& rect) const {
  const Recipe& recipe = weight().recipe();
  return (rect.row - piece().rect.row) * recipe.pitch +
         packed_bytes(recipe.coding, rect.column - piece().rect.column);
}

void Encoder::for_each_cell_run(const auto& action) const {
  const Parameter& grid = *weight().scales();
  const u64 end = cells_.column + cells_.columns;
  const u64 corner = cell_offset(grid, piece().matrix, cells_.row, cells_.column);
  if (grid.layout == Layout::rows) {
    const u64 pitch = grid.columns * dtype_width(grid.dtype);
    if (cells_.columns == grid.columns) return action(corner, 0, cells_.size());
    for (u64 r = 0; r < cells_.rows; ++r)
      action(corner + r * pitch, r * cells_.columns, cells_.columns);
    return;
  }
  for (u64 r = 0; r < cells_.rows; ++r) {
    for (u64 c = cells_.column, count = 0; c < end; c += count) {
      count = std::min(swizzle_columns - c % swizzle_columns, end - c);
      action(cell_offset(grid, piece().matrix, cells_.row + r, c),
             r * cells_.columns + c - cells_.column, count);
    }
  }
}

Tile Encoder::load_tile(const Rect& rect, Rows<const u8> values) {
  const Recipe& recipe = weight().recipe();
  Tile tile{weight().scheme.alphabet, weight().dtype, rect.rows, rect.columns, values, {}};
  if (bytes_->old_codes) tile.codes = {bytes_->old_codes + offset_of(rect), recipe.pitch};
  unpacked_ = false;

  const Parameter* grid = weight().scales();
  if (!grid) {
    cells_ = {0, 0, 1, 1};
    old_scales_.assign(1, 1);
    tile.scales = old_scales_.data();
    return tile;
  }

  cells_ = cells_of(recipe, rect);
  const u64 width = dtype_width(grid->dtype);
  const u8* stored =
      groups_span_pieces() ? visit_->settled.old_scales.data() : bytes_->scales.data();
  u8* cells = stored_cells_.reserve(cells_.size() * width + code_padding);
  for_each_cell_run([&](u64 place, u64 index, u64 count) {
    std::memcpy(cells + index * width, stored + (place - piece().scales.begin), count * width);
  });
  old_scales_.resize(cells_.size());
  read_scales(weight(), cells, visit_->settled.old_global(piece().matrix), old_scales_);
  if (const u64 zeros = check_scales(weight().name, recipe, old_scales_)) {
    if (!policy_.allows(Code::zero_scale))
      throw Error(zero_scale_finding(OutputTensor(weight().name, {}, recipe)));
    gatherer_.zero_scales += zeros;
  }

  tile.scales = old_scales_.data();
  tile.grid_pitch = cells_.columns;
  tile.block_rows = recipe.block_rows;
  tile.block_columns = recipe.block_columns;
  tile.row_phase = rect.row % recipe.block_rows;
  tile.column_phase = rect.column % recipe.block_columns;
  return tile;
}

Tile Encoder::with_byte_codes(Tile tile) {
  const Coding& coding = weight().recipe().coding;
  if (coding.bits == 8) return tile;
  const Rows<u8> codes{old_codes_.reserve(tile.rows * tile.columns), tile.columns};
  if (!std::exchange(unpacked_, true))
    kernels_.unpack(coding, tile.codes, tile.rows, tile.columns, codes);
  tile.codes = for_reading(codes);
  return tile;
}

Surveys Encoder::survey_tile(const Tile& tile) {
  peaks_.assign(cells_.size(), 0);
  Surveys surveys{peaks_.data()};
  if (weight().mode != ScaleMode::fresh) {
    old_peaks_.assign(cells_.size(), 0);
    outsiders_.assign(cells_.size(), 0);
    surveys = {peaks_.data(), old_peaks_.data(), outsiders_.data()};
  }
  kernels_.survey(surveys.old_peaks ? with_byte_codes(tile) : tile, surveys);
  return surveys;
}

/// The new peaks alone, which are cheap to find, clear nearly every group. For the others, the
/// reference's codes are decoded. The tile holds whole groups.
bool Encoder::has_shrunk_group(const Tile& tile) {
  peaks_.assign(cells_.size(), 0);
  kernels_.survey(tile, {peaks_.data()});
  const float limit = shrunk_limit(tile.alphabet);
  const auto is_low = [&](u64 cell) {
    return float_of(peaks_[cell]) < limit * std::abs(tile.scales[cell]);
  };
  u32 lows = 0;
  for (u64 cell = 0; cell < peaks_.size(); ++cell) lows += is_low(cell) ? 1 : 0;
  for (u64 cell = 0; lows > 0; ++cell) {
    if (!is_low(cell)) continue;
    --lows;
    Tile group = with_byte_codes(tile);
    const u64 row = cell / cells_.columns * tile.block_rows;
    const u64 column = cell % cells_.columns * tile.block_columns;
    group.rows = std::min(tile.block_rows, tile.rows - row);
    group.columns = std::min(tile.block_columns, tile.columns - column);
    group.values.data = tile.values[row] + column * dtype_width(tile.dtype);
    group.codes.data = group.codes[row] + column;
    group.scales += cell;
    u32 peak = 0;
    u32 old_peak = 0;
    u32 outsider = 0;
    kernels_.survey(group, {&peak, &old_peak, &outsider});
    if (has_shrunk(tile.alphabet, peak, old_peak, tile.scales[cell])) return true;
  }
  return false;
}

void Encoder::survey(const Visit& visit, PieceBytes& bytes, Survey& survey) {
  const Encoding& weight = visit.weight;
  const bool by_group = !survey.peaks.empty();
  const u64 width = dtype_width(weight.scales()->dtype);
  for_each_tile(visit, bytes, [&](const Rect& rect, Rows<const u8> values) {
    u32 peak = 0;
    Surveys found{&peak};
    if (by_group) {
      found = survey_tile(load_tile(rect, values));
      peak = *std::ranges::max_element(peaks_);
    } else {
      kernels_.survey({weight.scheme.alphabet, weight.dtype, rect.rows, rect.columns, values, {}},
                      found);
    }
    if (peak >= infinity_bits) fail_not_finite(weight);

    const std::lock_guard lock(survey.mutex);
    if (!survey.global_peaks.empty()) {
      u32& global_peak = survey.global_peaks[survey.global_peaks.size() == 1 ? 0 : piece().matrix];
      global_peak = std::max(global_peak, peak);
    }
    if (!by_group) return;
    for_each_cell_run([&](u64 place, u64 index, u64 count) {
      for (u64 cell = place / width; count > 0; --count, ++cell, ++index) {
        survey.peaks[cell] = std::max(survey.peaks[cell], found.peaks[index]);
        if (!found.old_peaks) continue;
        survey.old_peaks[cell] = std::max(survey.old_peaks[cell], found.old_peaks[index]);
        survey.outsiders[cell] |= found.outsiders[index];
      }
    });
  });
}

UpdateSample Encoder::sample(const Visit& visit, PieceBytes& bytes) {
  UpdateSample sample;
  for_each_tile(visit, bytes, [&](const Rect& rect, Rows<const u8> values) {
    if (!weight().is_in_blocks())
      return plain::sample_update(with_byte_codes(load_tile(rect, values)), sample);
    for (u64 r = 0; r < rect.rows; ++r) {
      blocks_.sample(weight(), values[r], rect.columns,
                     bytes.old_codes + offset_of(rect) + r * weight().recipe().pitch, sample);
    }
  });
  return sample;
}

std::vector<Rounded> Encoder::preview(const Visit& visit, PieceBytes& bytes) {
  global_ = visit.settled.global_scales(visit.strip.piece.matrix);
  std::vector<Rounded> found;
  found.reserve(visit.strip.rect.size());
  for_each_tile(visit, bytes, [&](const Rect& rect, Rows<const u8> values) {
    plain::preview(with_new_scales(rect, values), found);
  });
  return found;
}

Tally Encoder::encode(const Visit& visit, PieceBytes& bytes) {
  const Recipe& recipe = visit.weight.recipe();
  global_ = visit.settled.global_scales(visit.strip.piece.matrix);
  Tally tally;
  for_each_tile(visit, bytes, [&](const Rect& rect, Rows<const u8> values) {
    if (visit.weight.is_in_blocks()) {
      tally += encode_blocks(rect, values);
    } else if (recipe.quantized()) {
      tally += visit.weight.has_reference ? encode_tile(rect, values) : round_tile(rect, values);
    } else {
      for (u64 r = 0; r < rect.rows; ++r)
        update_dense(visit.weight, values[r], rect.columns,
                     bytes.codes.data() + offset_of(rect) + r * recipe.pitch);
    }
  });
  return tally;
}

/// The rows of a tile's values follow each other, and its blocks are made to, so that short rows
/// still fill the lanes of a search.
Tally Encoder::encode_blocks(const Rect& rect, Rows<const u8> values) {
  const Recipe& recipe = weight().recipe();
  const Rows<u8> stored{bytes_->codes.data() + offset_of(rect), recipe.pitch};
  const u64 pitch = packed_bytes(recipe.coding, rect.columns);
  if (pitch == stored.pitch) return blocks_.encode(weight(), values.data, rect.size(), stored.data);
  const Rows<u8> joined{set_aside_.reserve(rect.rows * pitch + code_padding), pitch};
  for (u64 r = 0; r < rect.rows && weight().has_reference; ++r)
    std::memcpy(joined[r], stored[r], pitch);
  const Tally tally = blocks_.encode(weight(), values.data, rect.size(), joined.data);
  for (u64 r = 0; r < rect.rows; ++r) std::memcpy(stored[r], joined[r], pitch);
  return tally;
}

Tally Encoder::encode_tile(const Rect& rect, Rows<const u8> values) {
  Tile tile = load_tile(rect, values);
  const Rows<u8> codes{bytes_->codes.data() + offset_of(rect), weight().recipe().pitch};
  if (tile.codes.data == codes.data) {
    // The old codes must outlast a first try, which writes over them.
    const u64 pitch = packed_bytes(weight().recipe().coding, rect.columns);
    const Rows<u8> aside{set_aside_.reserve(rect.rows * pitch + code_padding), pitch};
    for (u64 r = 0; r < rect.rows; ++r) {
      // The rows of a strip lie too far apart for the processor to foresee them.
      for (u64 at = 0; at <= std::min<u64>(pitch, 192); at += 64)
        __builtin_prefetch(codes[std::min(r + 16, rect.rows - 1)] + at);
      std::memcpy(aside[r], codes[r], pitch);
    }
    tile.codes = for_reading(aside);
  }

  // Fine-tuning seldom moves a weight out of its group's range. So the old scales are simply tried,
  // and the survey is spared unless the result, or that of the last tile, gives cause for it.
  const bool fixed = weight().mode == ScaleMode::keep || !weight().scales();
  std::optional<Outcome> outcome;
  if (fixed || (weight().mode == ScaleMode::automatic && !groups_span_pieces() && !expect_refits_ &&
                global_.after == global_.before)) {
    outcome = encode_with_old_scales(tile, codes);
    if (!fixed && (outcome->tally.clipped > 0 || outcome->may_be_blank || outcome->overflows ||
                   has_shrunk_group(tile)))
      outcome.reset();
  }
  if (!outcome) outcome = encode_with_new_scales(tile, codes);

  check(*outcome);
  if (outcome->tally.clipped > 0 && weight().mode != ScaleMode::keep) {
    fail(Code::overflow, weight().dense_location(),
         "{} has values that its codes cannot hold, and no scale that could grow; use a reference "
         "with scales, or --scales keep to clip them",
         quote(weight().name));
  }
  return outcome->tally;
}

void Encoder::check(const Outcome& outcome) const {
  if (outcome.not_finite) fail_not_finite(weight());
  if (outcome.overflows)
    fail(Code::overflow, weight().dense_location(),
         "{} has values so large that they would decode to infinity", quote(weight().name));
}

Tile Encoder::with_new_scales(const Rect& rect, Rows<const u8> values) {
  Tile tile{weight().scheme.alphabet, weight().dtype, rect.rows, rect.columns, values, {}};
  if (!try_short_scales(tile, rect)) {
    tile = load_tile(rect, values);
    choose_new_scales(tile);
    // A search gives up only on values that are not finite, which have been refused, or too large.
    if (weight().scheme.searches) check({.tally = {}, .overflows = true});
  }
  tile.scales = new_scales_.data();
  return tile;
}

Tally Encoder::round_tile(const Rect& rect, Rows<const u8> values) {
  const Recipe& recipe = weight().recipe();
  const Tile tile = with_new_scales(rect, values);
  const Rows<u8> codes{bytes_->codes.data() + offset_of(rect), recipe.pitch};
  const Outcome outcome = kernels_.round(tile, weight().scheme.overflow, recipe.coding.bits, codes);
  check(outcome);
  return outcome.tally;
}

/// Many short groups get their scales in one kernel. Gives the tile its grid, if that succeeds.
bool Encoder::try_short_scales(Tile& tile, const Rect& rect) {
  const Recipe& recipe = weight().recipe();
  if (recipe.block_rows != 1 || recipe.block_columns > longest_short_group) return false;
  cells_ = cells_of(recipe, rect);
  tile.block_rows = 1;
  tile.block_columns = recipe.block_columns;
  tile.grid_pitch = cells_.columns;
  const DType dtype = weight().scales()->dtype;
  new_scales_.resize(cells_.size() + code_padding);
  u8* stored = stored_cells_.reserve(new_scales_.size() * dtype_width(dtype));
  if (!kernels_.try_scales(tile,
                           {weight().scheme, dtype, global_.after, stored, new_scales_.data()}))
    return false;
  put_scales();
  return true;
}

Outcome Encoder::encode_codes(const Tile& tile, const float* scales, Rows<u8> codes) {
  const Coding& coding = weight().recipe().coding;
  const NewCodes stored{scales, treatments_.data(), codes};
  if (coding.bits == 8) return kernels_.encode(tile, stored);
  if (coding.bits == 4 && coding.packing == Packing::stream) {
    if (const auto outcome = kernels_.try_nibbles(tile, stored)) return *outcome;
  }
  const Rows<u8> bytes{new_codes_.reserve(tile.rows * tile.columns), tile.columns};
  const Outcome outcome =
      kernels_.encode(with_byte_codes(tile), {scales, treatments_.data(), bytes});
  if (!outcome.not_finite)
    kernels_.pack(coding, for_reading(bytes), tile.rows, tile.columns, codes);
  return outcome;
}

Outcome Encoder::encode_with_old_scales(const Tile& tile, Rows<u8> codes) {
  treatments_.assign(cells_.size(), weight().mode == ScaleMode::fresh ? encode_all : 0);
  return encode_codes(tile, tile.scales, codes);
}

void Encoder::put_scales() {
  const u64 width = dtype_width(weight().scales()->dtype);
  for_each_cell_run([&](u64 place, u64 index, u64 count) {
    std::memcpy(bytes_->scales.data() + (place - piece().scales.begin),
                stored_cells_.data() + index * width, count * width);
  });
}

u64 Encoder::choose_new_scales(const Tile& tile) {
  const u64 width = dtype_width(weight().scales()->dtype);
  u8* cells = stored_cells_.data();
  treatments_.resize(cells_.size());
  u64 refitted = 0;
  if (groups_span_pieces()) {
    for_each_cell_run([&](u64 place, u64 index, u64 count) {
      std::memcpy(cells + index * width, &visit_->settled.new_scales[place], count * width);
      std::memcpy(&treatments_[index], &visit_->settled.treatments[place / width], count);
    });
  } else {
    refitted = choose_scales(weight(), survey_tile(tile), old_scales_, global_, cells, treatments_);
    expect_refits_ = refitted > 0;
    put_scales();
  }
  new_scales_.resize(cells_.size());
  read_scales(weight(), cells, global_.after, new_scales_);
  return refitted;
}

Outcome Encoder::encode_with_new_scales(const Tile& tile, Rows<u8> codes) {
  const u64 refitted = choose_new_scales(tile);
  Outcome outcome = encode_codes(tile, new_scales_.data(), codes);
  outcome.tally.groups_refitted = refitted;
  return outcome;
}

}  // namespace unquant::encode
