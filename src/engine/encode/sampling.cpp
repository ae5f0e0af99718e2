#include "engine/encode/sampling.h"

#include <cmath>
#include <deque>

#include "engine/encode/work.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// Of a weight that is stored transposed, each stored column costs a read of DENSE.
constexpr u64 sampled_transposed_rows = 64;
constexpr u64 sampled_column_step = 128;
constexpr u64 block_column_step = 32;

/// NVFP4's groups are so short that their scales fit some of their values closely. The original's
/// own error is then only 0.7 to 0.8 of an even one, and 0.55 if the scales were searched.
constexpr double even_share_in_two_levels = 2.0 / 3;

/// A group with more rows than this covers the whole weight.
constexpr u64 most_group_rows = 128;

/// Where one side is stored transposed, a row of the sample is a column there, which costs a read
/// of each stored row. So the sample is a block, and else it is as few rows as will do.
bool is_sampled_as_block(const Encoding& weight) {
  return !weight.recipe().transposed && has_scattered_values(weight) && !is_permuted(weight);
}

/// The rows of a sample, or 0 for as few as will do.
u64 sampled_rows(const Encoding& weight, u64 units) {
  if (is_sampled_as_block(weight)) return static_cast<u64>(std::sqrt(units));
  return weight.recipe().transposed ? sampled_transposed_rows : 0;
}

/// It is fixed, so that every run and every `--part` job takes the same sample.
Tiling tiling_for(const Encoding& weight, u64 units) {
  const Recipe& recipe = weight.recipe();
  // Without a reference the scales are chosen too, for which a strip must hold whole groups.
  const u64 group_rows = recipe.block_rows > most_group_rows ? 1 : recipe.block_rows;
  const u64 rows = sampled_rows(weight, units);
  // A block needs several rows, but a tiling that aims at less than a padded row gives part of one.
  const u64 ideal = is_sampled_as_block(weight) ? std::max(units, 2 * recipe.columns) : units;
  const u64 room = weight.has_reference ? MiB : std::max(ideal, group_rows * recipe.columns);
  return {weight, room * Tiling::bytes_per_value(weight), rows, ideal};
}

Strip choose_strip(const Encoding& weight, const Tiling& tiling, Spot spot) {
  const Recipe& recipe = weight.recipe();
  const u64 units = spot.units;
  const u64 pieces = tiling.strips() / tiling.strips_per_piece();
  Piece piece = tiling.piece(static_cast<u64>(spot.place * static_cast<double>(pieces)));
  Rect& rect = piece.rect;
  if (rect.size() <= units) return {piece, rect};

  const bool has_whole_groups = !weight.has_reference && !tiling.groups_span_pieces();
  const u64 group_rows = has_whole_groups ? std::min(recipe.block_rows, rect.rows) : 1;
  const u64 group_columns = has_whole_groups ? std::min(recipe.block_columns, rect.columns) : 1;
  const u64 rows = std::min(sampled_rows(weight, units), ceil_div(units, group_columns));
  rect.rows =
      std::min(rect.rows, round_up(rows > 0 ? rows : ceil_div(units, rect.columns), group_rows));
  const u64 step =
      std::max<u64>({is_sampled_as_block(weight) ? block_column_step : sampled_column_step,
                     recipe.coding.block_values, group_columns});
  rect.columns = std::min(rect.columns, round_up(ceil_div(units, rect.rows), step));
  piece.codes.end = std::min(piece.codes.end, piece.codes.begin + rect.rows * recipe.pitch);
  return {piece, rect};
}

/// The stored bytes of a sample's new values, and of nothing around them.
class SampleBytes {
 public:
  explicit SampleBytes(const Visit& visit) {
    std::vector<Extent> extents;
    add_value_extents(visit.weight, visit.area(), extents);
    BatchLayout layout(std::move(extents));
    memory_.reserve(layout.bytes);
    batch_ = std::make_unique<Batch>(std::move(layout), memory_.data(), large_read_bytes, false);
    batch_->load();
  }

  const Batch* batch() const { return batch_.get(); }

 private:
  Buffer memory_;
  std::unique_ptr<Batch> batch_;
};

/// Gives `work` the scales that the real run will choose, after reading the weight and its
/// siblings.
void survey_whole(Work& work, std::deque<Work>& others, Encoder& encoder) {
  const ReadLimits limits{.batch_bytes = 8 * MiB, .encoder_bytes = 2 * MiB};
  Reader reader(limits);
  for (const Encoding* sibling : work.weight.siblings) {
    if (sibling != &work.weight)
      work.siblings->push_back(
          &others.emplace_back(*sibling, Tiling(*sibling, limits.encoder_bytes)));
  }
  for (Work* each : *work.siblings) {
    each->begin(nullptr);
    for (u64 strip = 0; strip < each->tiling.strips(); ++strip) {
      const Visit visit{each->weight, each->tiling, each->settled, each->tiling.strip(strip),
                        reader,       nullptr,      nullptr};
      encoder.survey(visit, encoder.spare, each->survey);
    }
  }
}

UpdateTrial compare(std::span<const Rounded> before, std::span<const Rounded> after, double times) {
  UpdateTrial trial;
  for (size_t i = 0; i < after.size(); ++i) {
    const double x = after[i].exact;
    const double y = after[i].rounded;
    const double r = before[i].rounded;
    const double d = x - before[i].exact;
    trial.value_squares += times * x * x;
    trial.update_squares += times * d * d;
    trial.error_squares += times * (r - x) * (r - x);
    trial.update_products.add(times * (y - r) * d);
    trial.gain.add(times * ((r - x) * (r - x) - (y - x) * (y - x)));
    // Between two codes, a tiny update moves a value by a whole step with a chance of d / step. A
    // sample may meet no such move, so their variance is added too. The error is a quarter step.
    const double step = 4 * std::abs(r - before[i].exact);
    trial.update_products.variance += times * times * d * d * std::abs(d) * step;
  }
  return trial;
}

double share_of(const Encoding& weight, const Strip& strip) {
  return static_cast<double>(strip.rect.size()) / static_cast<double>(weight.recipe().units());
}

}  // namespace

bool is_permuted(const Encoding& weight) {
  return weight.sources.front().dense->main_recipe().has(Role::row_order);
}

UpdateSample sample_weight(const Encoding& weight, Spot spot, const Policy& policy) {
  const Tiling tiling = tiling_for(weight, spot.units);
  const Strip strip = choose_strip(weight, tiling, spot);
  if (strip.rect.size() == 0) return {};

  Settled settled;
  settled.read_old_scales(weight, tiling, nullptr);
  const ReadLimits limits;
  Reader reader(limits);
  Visit visit{weight, tiling, settled, strip, reader, nullptr, nullptr, true};
  const SampleBytes bytes(visit);
  visit.values = bytes.batch();

  Encoder encoder(policy);
  encoder.load(visit, encoder.spare);
  UpdateSample whole;
  whole.add(encoder.sample(visit, encoder.spare), 1 / share_of(weight, strip));
  if (weight.scheme.fit == Fit::two_level) whole.even_error_squares *= even_share_in_two_levels;
  return whole;
}

bool has_wide_scale(const Encoding& weight) {
  // A search has a power of two as its global scale, and any of those gives the same values.
  return tiling_for(weight, sampled_column_step).groups_span_pieces() ||
         (weight.global_scale() && !weight.scheme.searches);
}

UpdateTrial try_update(const Encoding& weight, Spot spot, WideScales scales, const Policy& policy) {
  Work work(weight, tiling_for(weight, spot.units));
  work.begin(nullptr);
  const Strip strip = choose_strip(weight, work.tiling, spot);
  const ReadLimits limits;
  Reader reader(limits);
  const auto visit_of = [&](const Encoding& values, const Batch* batch) {
    return Visit{values, work.tiling, work.settled, strip, reader, batch, nullptr, true};
  };
  const SampleBytes bytes(visit_of(weight, nullptr));

  Encoder encoder(policy);
  if (work.moves_global_scale() || work.surveys_groups()) {
    std::deque<Work> others;
    work.siblings = std::make_shared<std::vector<Work*>>(1, &work);
    if (scales == WideScales::from_whole_weight) {
      survey_whole(work, others, encoder);
    } else {
      encoder.survey(visit_of(weight, bytes.batch()), encoder.spare, work.survey);
    }
    for (Work* each : *work.siblings) each->note_surveyed(0);
    work.settle();
  }

  const auto round = [&](const Encoding& values) {
    const Visit visit = visit_of(values, bytes.batch());
    encoder.load(visit, encoder.spare);
    return encoder.preview(visit, encoder.spare);
  };
  OutputTensor source = *weight.sources.front().dense;
  source.updates.clear();
  Encoding untuned = weight;
  untuned.sources.front().dense = &source;
  const std::vector<Rounded> before = round(untuned);
  return compare(before, round(weight), 1 / share_of(weight, strip));
}

}  // namespace unquant::encode
