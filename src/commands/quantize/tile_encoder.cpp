#include "commands/quantize/tile_encoder.h"

#include "base/text.h"
#include "base/threads.h"
#include "commands/quantize/dense_update.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "tensor/grids.h"
#include "tensor/slice_loader.h"

namespace unquant::encode {
namespace {

void read_bytes(const StoredTensor& tensor, Interval bytes, Buffer& buffer) {
  tensor.file->read(tensor.offset + bytes.begin,
                    {buffer.reserve(bytes.size() + code_padding), bytes.size()});
}

/// Whether encoding writes every bit of a tile's codes. Padding is taken over from REF.
bool is_made_anew(const Recipe& recipe, const Tile& tile) {
  return recipe.quantized() && 8 * tile.codes.size() == recipe.coding.bits * tile.rect.size();
}

Rows<const u8> for_reading(Rows<u8> rows) { return {rows.data, rows.pitch}; }

}  // namespace

void Settled::read_old_scales(const Weight& weight, const Tiling& tiling) {
  if (weight.global_scale()) old_globals = read_global_scales(weight);
  if (!tiling.groups_span_tiles()) return;
  const StoredTensor& tensor = *weight.scales()->tensor;
  old_scales.resize(tensor.bytes);
  tensor.file->read(tensor.offset, old_scales);
}

GlobalScales Settled::global_scales(u64 index) const {
  if (old_globals.empty()) return {};
  if (old_globals.size() == 1) index = 0;
  return {old_globals[index], (new_globals.empty() ? old_globals : new_globals)[index]};
}

TileEncoder::TileEncoder(const Engine& engine, ScaleMode mode, const Policy& policy, bool may_map)
    : kernels_(kernels_for(simd_name())),
      mode_(mode),
      policy_(policy),
      may_map_(may_map),
      dense_(engine, policy, zero_scales_, may_map) {}

std::span<const u8> TileEncoder::copy(const View& view, Interval units) {
  const u64 bytes = units.size() * dtype_width(view.output.dtype);
  if (!dense_.read(view, units, codes_.reserve(bytes))) fail_not_finite(*view.tensor);
  return {codes_.data(), bytes};
}

void TileEncoder::begin(const Weight& weight, const Tiling& tiling, const Tile& tile,
                        const Settled& settled) {
  weight_ = &weight;
  tiling_ = &tiling;
  settled_ = &settled;
  tile_ = tile;
  if (tile.scales.size() > 0) read_bytes(*weight.scales()->tensor, tile.scales, scales_);
  global_ = settled.global_scales(tile.matrix);
}

Slab TileEncoder::load_codes() {
  const Recipe& recipe = weight_->recipe();
  const StoredTensor& codes = recipe.codes();
  codes_.reserve(tile_.codes.size() + code_padding);
  if (may_map_ && !recipe.transposed && is_made_anew(recipe, tile_)) {
    Slab slab =
        Slab::map(*codes.file, codes.offset + tile_.codes.begin, tile_.codes.size(), recipe.pitch);
    if (slab.mapping) return slab;
  }
  read_bytes(codes, tile_.codes, codes_);
  return {{codes_.data(), recipe.pitch}};
}

void TileEncoder::for_each_patch(const auto& visit) {
  const bool transposed = weight_->recipe().transposed;
  const u64 width = dtype_width(weight_->dtype);
  const Rect& whole = tile_.rect;
  for (u64 column = 0; column < whole.columns && whole.rows > 0;
       column += tiling_->slab_columns()) {
    check_interrupt();
    const Rect slab{whole.row, whole.column + column, whole.rows,
                    std::min(tiling_->slab_columns(), whole.columns - column)};
    const Slab dense = dense_.read(*weight_, tile_.matrix, transposed ? slab.transposed() : slab);
    const Rows<const u8> values = dense.rows;
    for (u64 row = 0; row < slab.rows; row += tiling_->patch_rows()) {
      const Rect rect{slab.row + row, slab.column, std::min(tiling_->patch_rows(), slab.rows - row),
                      slab.columns};
      if (!transposed) {
        visit(rect, Rows<const u8>{values[row], values.pitch});
        continue;
      }
      const Rows<u8> turned{turned_.reserve(rect.size() * width), rect.columns * width};
      kernels_.transpose(width, {values.data + row * width, values.pitch}, rect.columns, rect.rows,
                         turned);
      visit(rect, for_reading(turned));
    }
    dense.check();
  }
}

u64 TileEncoder::offset_of(const Rect& rect) const {
  const Recipe& recipe = weight_->recipe();
  return (rect.row - tile_.rect.row) * recipe.pitch +
         packed_bytes(recipe.coding, rect.column - tile_.rect.column);
}

void TileEncoder::for_each_cell_run(const auto& visit) const {
  const Parameter& grid = *weight_->scales();
  const u64 end = cells_.column + cells_.columns;
  const u64 corner = cell_offset(grid, tile_.matrix, cells_.row, cells_.column);
  if (grid.layout == Layout::rows) {
    const u64 pitch = grid.columns * dtype_width(grid.dtype);
    if (cells_.columns == grid.columns) return visit(corner, 0, cells_.size());
    for (u64 r = 0; r < cells_.rows; ++r)
      visit(corner + r * pitch, r * cells_.columns, cells_.columns);
    return;
  }
  for (u64 r = 0; r < cells_.rows; ++r) {
    for (u64 c = cells_.column, count = 0; c < end; c += count) {
      count = std::min(swizzle_columns - c % swizzle_columns, end - c);
      visit(cell_offset(grid, tile_.matrix, cells_.row + r, c),
            r * cells_.columns + c - cells_.column, count);
    }
  }
}

Patch TileEncoder::load_patch(const Rect& rect, Rows<const u8> values, const Slab& codes) {
  const Recipe& recipe = weight_->recipe();
  Patch patch{weight_->scheme.alphabet, weight_->dtype, rect.rows, rect.columns, values, {}};
  if (codes.rows.data) patch.codes = {codes.rows.data + offset_of(rect), recipe.pitch};
  unpacked_ = false;

  const Parameter* grid = weight_->scales();
  if (!grid) {
    cells_ = {0, 0, 1, 1};
    old_scales_.assign(1, 1);
    patch.scales = old_scales_.data();
    return patch;
  }

  cells_ = cells_of(recipe, rect);
  const u64 width = dtype_width(grid->dtype);
  const u8* stored = tiling_->groups_span_tiles() ? settled_->old_scales.data() : scales_.data();
  u8* cells = stored_cells_.reserve(cells_.size() * width + code_padding);
  for_each_cell_run([&](u64 place, u64 index, u64 count) {
    std::memcpy(cells + index * width, stored + (place - tile_.scales.begin), count * width);
  });
  old_scales_.resize(cells_.size());
  read_scales(*weight_, cells, global_.before, old_scales_);
  if (const u64 zeros = check_scales(weight_->name, recipe, old_scales_)) {
    if (!policy_.allows(Code::zero_scale))
      throw Error(zero_scale_finding(OutputTensor(weight_->name, {}, recipe)));
    zero_scales_ += zeros;
  }

  patch.scales = old_scales_.data();
  patch.grid_pitch = cells_.columns;
  patch.block_rows = recipe.block_rows;
  patch.block_columns = recipe.block_columns;
  patch.row_phase = rect.row % recipe.block_rows;
  patch.column_phase = rect.column % recipe.block_columns;
  return patch;
}

Patch TileEncoder::with_byte_codes(Patch patch) {
  const Coding& coding = weight_->recipe().coding;
  if (coding.bits == 8) return patch;
  const Rows<u8> codes{old_codes_.reserve(patch.rows * patch.columns), patch.columns};
  if (!std::exchange(unpacked_, true))
    kernels_.unpack(coding, patch.codes, patch.rows, patch.columns, codes);
  patch.codes = for_reading(codes);
  return patch;
}

Surveys TileEncoder::survey_patch(const Patch& patch) {
  peaks_.assign(cells_.size(), 0);
  Surveys surveys{peaks_.data()};
  if (mode_ != ScaleMode::fresh) {
    old_peaks_.assign(cells_.size(), 0);
    outsiders_.assign(cells_.size(), 0);
    surveys = {peaks_.data(), old_peaks_.data(), outsiders_.data()};
  }
  kernels_.survey(surveys.old_peaks ? with_byte_codes(patch) : patch, surveys);
  return surveys;
}

/// The new peaks alone, which are cheap to find, clear nearly every group. For the others, REF's
/// codes are decoded. The patch holds whole groups.
bool TileEncoder::has_shrunk_group(const Patch& patch) {
  peaks_.assign(cells_.size(), 0);
  kernels_.survey(patch, {peaks_.data()});
  const float limit = shrunk_limit(patch.alphabet);
  for (u64 cell = 0; cell < peaks_.size(); ++cell) {
    if (!(float_of(peaks_[cell]) < limit * std::abs(patch.scales[cell]))) continue;
    Patch group = with_byte_codes(patch);
    const u64 row = cell / cells_.columns * patch.block_rows;
    const u64 column = cell % cells_.columns * patch.block_columns;
    group.rows = std::min(patch.block_rows, patch.rows - row);
    group.columns = std::min(patch.block_columns, patch.columns - column);
    group.values.data = patch.values[row] + column * dtype_width(patch.dtype);
    group.codes.data = group.codes[row] + column;
    group.scales += cell;
    u32 peak = 0;
    u32 old_peak = 0;
    u32 outsider = 0;
    kernels_.survey(group, {&peak, &old_peak, &outsider});
    if (has_shrunk(patch.alphabet, peak, old_peak, patch.scales[cell])) return true;
  }
  return false;
}

void TileEncoder::survey(const Weight& weight, const Tiling& tiling, const Tile& tile,
                         const Settled& settled, Survey& survey) {
  begin(weight, tiling, tile, settled);
  const bool by_group = !survey.peaks.empty();
  const Slab codes = by_group && mode_ != ScaleMode::fresh ? load_codes() : Slab();
  const u64 width = dtype_width(weight.scales()->dtype);
  for_each_patch([&](const Rect& rect, Rows<const u8> values) {
    u32 peak = 0;
    Surveys found{&peak};
    if (by_group) {
      found = survey_patch(load_patch(rect, values, codes));
      peak = *std::ranges::max_element(peaks_);
    } else {
      kernels_.survey({weight.scheme.alphabet, weight.dtype, rect.rows, rect.columns, values, {}},
                      found);
    }
    if (peak >= infinity_bits) fail_not_finite(weight);

    const std::lock_guard lock(survey.mutex);
    if (!survey.global_peaks.empty()) {
      u32& global_peak = survey.global_peaks[survey.global_peaks.size() == 1 ? 0 : tile.matrix];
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
  codes.check();
}

UpdateSample TileEncoder::sample(const Weight& weight, const Tiling& tiling, const Tile& tile,
                                 const Settled& settled) {
  begin(weight, tiling, tile, settled);
  const Slab codes = load_codes();
  UpdateSample sample;
  for_each_patch([&](const Rect& rect, Rows<const u8> values) {
    plain::sample_update(with_byte_codes(load_patch(rect, values, codes)), sample);
  });
  codes.check();
  return sample;
}

EncodedTile TileEncoder::encode(const Weight& weight, const Tiling& tiling, const Tile& tile,
                                const Settled& settled) {
  begin(weight, tiling, tile, settled);
  const Slab old_codes = load_codes();
  Tally tally;
  for_each_patch([&](const Rect& rect, Rows<const u8> values) {
    if (weight.recipe().quantized()) {
      tally += encode_patch(rect, values, old_codes);
      return;
    }
    for (u64 r = 0; r < rect.rows; ++r)
      update_dense(weight, values[r], rect.columns,
                   codes_.data() + offset_of(rect) + r * weight.recipe().pitch);
  });
  old_codes.check();
  return {{codes_.data(), tile.codes.size()}, {scales_.data(), tile.scales.size()}, tally};
}

Tally TileEncoder::encode_patch(const Rect& rect, Rows<const u8> values, const Slab& old_codes) {
  Patch patch = load_patch(rect, values, old_codes);
  const Rows<u8> codes{codes_.data() + offset_of(rect), weight_->recipe().pitch};
  if (!old_codes.mapping) {
    // The old codes must outlast a first try, which writes over them.
    const u64 pitch = packed_bytes(weight_->recipe().coding, rect.columns);
    const Rows<u8> aside{set_aside_.reserve(rect.rows * pitch + code_padding), pitch};
    for (u64 r = 0; r < rect.rows; ++r) {
      // The rows of a strip lie too far apart for the processor to foresee them.
      for (u64 at = 0; at <= std::min<u64>(pitch, 192); at += 64)
        __builtin_prefetch(codes[std::min(r + 16, rect.rows - 1)] + at);
      std::memcpy(aside[r], codes[r], pitch);
    }
    patch.codes = for_reading(aside);
  }

  // Fine-tuning seldom moves a weight out of its group's range. So the old scales are simply tried,
  // and the survey is spared unless the result, or that of the last patch, gives cause for it.
  const bool fixed = mode_ == ScaleMode::keep || !weight_->scales();
  std::optional<Outcome> outcome;
  if (fixed || (mode_ == ScaleMode::automatic && !tiling_->groups_span_tiles() && !expect_refits_ &&
                global_.after == global_.before)) {
    outcome = encode_with_old_scales(patch, codes);
    if (!fixed && (outcome->tally.clipped > 0 || outcome->may_be_blank || outcome->overflows ||
                   has_shrunk_group(patch)))
      outcome.reset();
  }
  if (!outcome) outcome = encode_with_new_scales(patch, codes);

  if (outcome->not_finite) fail_not_finite(*weight_);
  if (outcome->overflows)
    fail(Code::overflow, weight_->dense_location(),
         "{} has values so large that they would decode to infinity", quote(weight_->name));
  if (outcome->tally.clipped > 0 && mode_ != ScaleMode::keep) {
    fail(Code::overflow, weight_->dense_location(),
         "{} has values that its codes cannot hold, and no scale that could grow; use a reference "
         "with scales, or --scales keep to clip them",
         quote(weight_->name));
  }
  return outcome->tally;
}

Outcome TileEncoder::encode_codes(const Patch& patch, const float* scales, Rows<u8> codes) {
  const Coding& coding = weight_->recipe().coding;
  const Encoding stored{scales, treatments_.data(), codes};
  if (coding.bits == 8) return kernels_.encode(patch, stored);
  if (coding.bits == 4 && coding.packing == Packing::stream) {
    if (const auto outcome = kernels_.try_nibbles(patch, stored)) return *outcome;
  }
  const Rows<u8> bytes{new_codes_.reserve(patch.rows * patch.columns), patch.columns};
  const Outcome outcome =
      kernels_.encode(with_byte_codes(patch), {scales, treatments_.data(), bytes});
  if (!outcome.not_finite)
    kernels_.pack(coding, for_reading(bytes), patch.rows, patch.columns, codes);
  return outcome;
}

Outcome TileEncoder::encode_with_old_scales(const Patch& patch, Rows<u8> codes) {
  treatments_.assign(cells_.size(), mode_ == ScaleMode::fresh ? encode_all : 0);
  return encode_codes(patch, patch.scales, codes);
}

Outcome TileEncoder::encode_with_new_scales(const Patch& patch, Rows<u8> codes) {
  const u64 width = dtype_width(weight_->scales()->dtype);
  u8* cells = stored_cells_.data();
  treatments_.resize(cells_.size());
  u64 refitted = 0;
  if (tiling_->groups_span_tiles()) {
    for_each_cell_run([&](u64 place, u64 index, u64 count) {
      std::memcpy(cells + index * width, &settled_->new_scales[place], count * width);
      std::memcpy(&treatments_[index], &settled_->treatments[place / width], count);
    });
  } else {
    refitted = choose_scales(*weight_, mode_, survey_patch(patch), old_scales_, global_, cells,
                             treatments_);
    expect_refits_ = refitted > 0;
    for_each_cell_run([&](u64 place, u64 index, u64 count) {
      std::memcpy(scales_.data() + (place - tile_.scales.begin), cells + index * width,
                  count * width);
    });
  }
  new_scales_.resize(cells_.size());
  read_scales(*weight_, cells, global_.after, new_scales_);
  Outcome outcome = encode_codes(patch, new_scales_.data(), codes);
  outcome.tally.groups_refitted = refitted;
  return outcome;
}

}  // namespace unquant::encode
