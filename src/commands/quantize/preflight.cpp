#include "commands/quantize/preflight.h"

#include <cmath>

#include "base/hash.h"
#include "base/text.h"
#include "base/threads.h"
#include "engine/encode/encoder.h"
#include "engine/encode/trial.h"
#include "engine/engine.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// The plain kernel takes a few milliseconds for these, and they put each ratio within about 1%.
constexpr u64 sampled_units = 256 * KiB;
constexpr u64 first_sampled_weights = 256;
constexpr u64 first_permuted_weights = 16;

/// Of a weight that is stored transposed, each stored column costs a read of DENSE.
constexpr u64 sampled_transposed_rows = 64;
constexpr u64 sampled_column_step = 128;
constexpr u64 block_column_step = 32;

/// If the output follows less of the update than this, the fine-tuning may be lost.
constexpr double least_update_kept = 0.5;

/// Weights that descend from REF's unquantized original differ from REF by its own rounding, which
/// the output does not follow either. But they lie anywhere between two codes, and tuned copies of
/// REF's values lie close to one. Their squared error is under this share of that of the others.
constexpr double least_even_error = 0.75;

/// NVFP4's groups are so short that their scales fit some of their values closely. The original's
/// own error is then only 0.7 to 0.8 of an even one, and 0.55 if the scales were searched.
constexpr double even_share_in_two_levels = 2.0 / 3;

/// Rounding to four bits and heavy tuning together move weights by a third of their norm.
/// Smoothing, which moves a factor from each activation into the weights, moves them by more than
/// all of it.
constexpr double most_update_for_old_activations = 1;

/// How many weights are encoded on trial, in part or whole.
constexpr u64 tried_weights = 8;
constexpr u64 tried_whole_weights = 2;

/// A tiny update moves few values, each by a whole step, so a trial of it is noisy.
constexpr double standard_errors_of_doubt = 3;

bool follows_reference(const Encoding& weight) {
  return weight.recipe().quantized() && weight.has_reference;
}

bool has_updated_codes(const Encoding& weight) {
  const OutputTensor& source = *weight.sources.front().dense;
  return source.quantized() && !source.updates.empty();
}

std::vector<const Encoding*> choose_weights(const Contents& contents, u64 most,
                                            bool (*is_wanted)(const Encoding&)) {
  std::vector<const Encoding*> all;
  for (const Encoding& weight : contents.weights) {
    if (is_wanted(weight)) all.push_back(&weight);
  }
  std::vector<const Encoding*> chosen;
  for (const size_t position : spread_sample(all.size(), std::min<u64>(all.size(), most)))
    chosen.push_back(all[position]);
  return chosen;
}

/// Whether a sample needs a little of every stored row, and so costs as much as the whole weight.
bool is_permuted(const Encoding& weight) {
  return weight.sources.front().dense->main_recipe().has(Role::row_order);
}

/// About `units` from the middle of the weight, scaled up to stand for all of it.
UpdateSample sample_weight(const Encoding& weight, u64 units, const Policy& policy) {
  const Recipe& recipe = weight.recipe();
  // Where one side is stored transposed, a row of the sample is a column there, which costs a read
  // of each stored row. So the sample is a block, and else it is as few rows as will do.
  u64 rows = recipe.transposed ? sampled_transposed_rows : 0;
  const bool is_block = !recipe.transposed && has_scattered_values(weight) && !is_permuted(weight);
  if (is_block) rows = static_cast<u64>(std::sqrt(units));
  const Tiling tiling(weight, MiB * Tiling::bytes_per_value(weight), rows, units);

  Piece piece = tiling.piece((tiling.strips() / tiling.strips_per_piece() - 1) / 2);
  Rect& rect = piece.rect;
  if (rect.size() == 0) return {};
  if (rect.size() > units) {
    rect.rows = std::min(rect.rows, rows > 0 ? rows : ceil_div(units, rect.columns));
    const u64 step = std::max<u64>(is_block ? block_column_step : sampled_column_step,
                                   recipe.coding.block_values);
    rect.columns = std::min(rect.columns, round_up(ceil_div(units, rect.rows), step));
    piece.codes.end = std::min(piece.codes.end, piece.codes.begin + rect.rows * recipe.pitch);
  }

  Settled settled;
  settled.read_old_scales(weight, tiling, nullptr);
  const ReadLimits limits;
  Reader reader(limits);
  Visit visit{weight, tiling, settled, {piece, rect}, reader, nullptr, nullptr, true};
  std::vector<Extent> extents;
  add_value_extents(weight, visit.area(), extents);
  BatchLayout layout(std::move(extents));
  Buffer memory;
  memory.reserve(layout.bytes);
  Batch batch(std::move(layout), memory.data(), large_read_bytes, false);
  batch.load();
  visit.values = &batch;

  Encoder encoder(policy);
  encoder.load(visit, encoder.spare);
  UpdateSample whole;
  whole.add(encoder.sample(visit, encoder.spare),
            static_cast<double>(recipe.units()) / static_cast<double>(rect.size()));
  if (weight.scheme.fit == Fit::two_level) whole.even_error_squares *= even_share_in_two_levels;
  return whole;
}

UpdateSample sample_weights(std::span<const Encoding* const> weights, const Resources& resources,
                            const Policy& policy) {
  const bool any_far = std::ranges::any_of(weights, [](const Encoding* weight) {
    return is_far(std::max(weight->recipe().codes().file->medium(),
                           weight->sources.front().dense->first_codes().file->medium()));
  });
  std::vector<UpdateSample> samples(weights.size());
  for_each_in_parallel(
      weights.size(), any_far ? far_readers : resources.usable_threads(), [&](u64 i) {
        samples[i] = sample_weight(
            *weights[i], std::max(sampled_units / weights.size(), sampled_column_step), policy);
      });
  UpdateSample total;
  for (const UpdateSample& sample : samples) total.add(sample, 1);
  return total;
}

/// A tuning may touch few weights, such as the attention of a model that is nearly all experts.
/// So the sample widens until it meets a change.
UpdateSample sample_model(const Contents& contents, const Resources& resources,
                          Findings& findings) {
  const u64 at_first = std::ranges::any_of(contents.weights, is_permuted) ? first_permuted_weights
                                                                          : first_sampled_weights;
  for (u64 count = at_first;; count *= 16) {
    const std::vector<const Encoding*> weights = choose_weights(contents, count, follows_reference);
    const UpdateSample sample = sample_weights(weights, resources, findings.policy());
    if (sample.update_squares > 0 || weights.size() < count) return sample;
  }
}

Finding lost_update(std::string_view update, double kept, std::string_view advice) {
  return make_finding(Code::update_lost, {},
                      "only {:.0f}% of {} would survive rounding: the tuning is smaller than the "
                      "format's step, so serve the adapter or the dense model instead{}",
                      std::floor(100 * std::max(kept, 0.0)), update, advice);
}

}  // namespace

bool judge_update(const Contents& contents, ScaleMode mode, const Resources& resources,
                  Findings& findings) {
  const UpdateSample sample = sample_model(contents, resources, findings);
  // A user who has chosen the scales with --scales is only warned of what comes of them.
  const bool is_chosen = mode != ScaleMode::automatic;
  const bool is_undone = sample.update_products < least_update_kept * sample.update_squares;
  const bool lies_near_codes = sample.error_squares < least_even_error * sample.even_error_squares;
  if (is_undone && lies_near_codes) {
    const bool is_in_blocks = std::ranges::any_of(contents.weights, &Encoding::is_in_blocks);
    findings.add(mild_if(
        is_chosen,
        lost_update(
            "the change from the reference", sample.update_products / sample.update_squares,
            is_in_blocks ? "; or tune the unquantized base, and pass --scales fresh" : "")));
  }
  if (contents.calibrated && !is_chosen &&
      sample.update_squares > most_update_for_old_activations * sample.value_squares) {
    findings.add(
        Code::copied_scales, contents.calibrated->location(),
        "the weights are far from the reference's, which may have been smoothed, so its scales of "
        "activations, such as {}, cannot fit them; use a reference with dynamic activations",
        quote(contents.calibrated->name));
  }
  return is_undone && !lies_near_codes;
}

void judge_adapters(const Contents& contents, Findings& findings) {
  auto weights = choose_weights(contents, tried_weights, has_updated_codes);
  if (std::ranges::any_of(weights, [](const Encoding* each) { return needs_whole_weight(*each); }))
    weights = choose_weights(contents, tried_whole_weights, has_updated_codes);
  UpdateTrial trial;
  for (const Encoding* weight : weights) trial += try_update(*weight, findings.policy());
  const double doubt = standard_errors_of_doubt * std::sqrt(trial.variance);
  if (trial.update_products + doubt < least_update_kept * trial.update_squares) {
    findings.add(lost_update("the adapter's update", trial.update_products / trial.update_squares,
                             "; or use a scheme with more bits, or the unquantized base"));
  }
}

void check_copied_weights(const Contents& contents, const Resources& resources,
                          Findings& findings) {
  ViewList views;
  for (const OutputTensor* weight : contents.copied_weights)
    views.push_back({weight, {DType::F32}});
  if (views.empty()) return;
  AnomalyLog log;
  Resources on_cpu = resources;
  on_cpu.device = Resources::Device::cpu;
  Engine(on_cpu, Workload({&views, 1}), findings).stream({&views, 1}, [&](const Chunk& chunk) {
    log.add(chunk);
  });
  for (const auto& [view, seen] : log.entries()) {
    if (seen.zero_scales > 0) findings.add(zero_scale_finding(*view.tensor));
    if (seen.overflows > 0) findings.add(overflow_finding(*view.tensor, DType::F32));
    if (seen.nans + seen.infinities > 0) findings.add(non_finite_finding(*view.tensor, seen));
  }
}

}  // namespace unquant::encode
