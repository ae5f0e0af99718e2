#include "commands/quantize/preflight.h"

#include "base/hash.h"
#include "base/text.h"
#include "base/threads.h"
#include "commands/quantize/tile_encoder.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// The plain kernel takes a few milliseconds for these, and they put each ratio within about 1%.
constexpr u64 sampled_units = 256 * KiB;
constexpr u64 first_sampled_weights = 256;

/// Of a weight that is stored transposed, each stored column costs a read of DENSE.
constexpr u64 sampled_transposed_rows = 64;
constexpr u64 sampled_column_step = 128;

/// If the output follows less of the update than this, the fine-tuning may be lost.
constexpr double least_update_kept = 0.5;

/// Weights that descend from REF's unquantized original differ from REF by its own rounding, which
/// the output does not follow either. But they lie anywhere between two codes, and tuned copies of
/// REF's values lie close to one. Their squared error is under this share of that of the others.
constexpr double least_even_error = 0.75;

/// Rounding to four bits and heavy tuning together move weights by a third of their norm.
/// Smoothing, which moves a factor from each activation into the weights, moves them by more than
/// all of it.
constexpr double most_update_for_old_activations = 1;

Resources on_cpu(Resources resources) {
  resources.device = Resources::Device::cpu;
  return resources;
}

std::vector<const Weight*> choose_weights(const Contents& contents, u64 most) {
  std::vector<const Weight*> all;
  for (const Weight& weight : contents.weights) {
    if (weight.recipe().quantized()) all.push_back(&weight);
  }
  std::vector<const Weight*> chosen;
  for (const size_t position : spread_sample(all.size(), std::min<u64>(all.size(), most)))
    chosen.push_back(all[position]);
  return chosen;
}

/// About `units` from the middle of the weight, scaled up to stand for all of it.
UpdateSample sample_weight(const Weight& weight, u64 units, TileEncoder& encoder) {
  const Recipe& recipe = weight.recipe();
  const Tiling tiling(weight, {units, MiB, sampled_transposed_rows * recipe.pitch});
  Tile tile = tiling.tile((tiling.count() - 1) / 2);
  Rect& rect = tile.rect;
  if (rect.size() == 0) return {};
  if (rect.size() > units) {
    rect.rows = std::min(
        rect.rows, recipe.transposed ? sampled_transposed_rows : ceil_div(units, rect.columns));
    rect.columns =
        std::min(rect.columns, round_up(ceil_div(units, rect.rows), sampled_column_step));
    tile.codes.end = std::min(tile.codes.end, tile.codes.begin + rect.rows * recipe.pitch);
  }

  Settled settled;
  settled.read_old_scales(weight, tiling);
  UpdateSample whole;
  whole.add(encoder.sample(weight, tiling, tile, settled),
            static_cast<double>(recipe.units()) / static_cast<double>(rect.size()));
  return whole;
}

UpdateSample sample_weights(std::span<const Weight* const> weights, const Resources& resources,
                            Findings& findings) {
  if (weights.empty()) return {};
  Resources small = on_cpu(resources);
  small.chunk_rows = 0;
  const Engine engine(small, Workload(), findings);
  const bool any_far = std::ranges::any_of(weights, [](const Weight* weight) {
    return is_far(std::max(weight->recipe().codes().file->medium(),
                           medium_of(*weight->sources.front().dense)));
  });

  std::vector<UpdateSample> samples(weights.size());
  for_each_in_parallel(weights.size(), any_far ? far_readers : engine.budget().threads, [&](u64 i) {
    TileEncoder encoder(engine, ScaleMode::keep, findings.policy(), false);
    samples[i] = sample_weight(
        *weights[i], std::max(sampled_units / weights.size(), sampled_column_step), encoder);
  });
  UpdateSample total;
  for (const UpdateSample& sample : samples) total.add(sample, 1);
  return total;
}

/// A tuning may touch few weights, such as the attention of a model that is nearly all experts.
/// So the sample widens until it meets a change.
UpdateSample sample_model(const Contents& contents, const Resources& resources,
                          Findings& findings) {
  for (u64 count = first_sampled_weights;; count *= 16) {
    const std::vector<const Weight*> weights = choose_weights(contents, count);
    const UpdateSample sample = sample_weights(weights, resources, findings);
    if (sample.update_squares > 0 || weights.size() < count) return sample;
  }
}

}  // namespace

void judge_update(const Contents& contents, ScaleMode mode, const Resources& resources,
                  Findings& findings) {
  const UpdateSample sample = sample_model(contents, resources, findings);
  // Who chooses another mode has said which scales to use, whatever comes of it.
  const bool is_chosen = mode != ScaleMode::automatic;
  if (sample.update_products < least_update_kept * sample.update_squares &&
      sample.error_squares < least_even_error * sample.even_error_squares) {
    findings.add(mild_if(
        is_chosen,
        make_finding(
            Code::update_lost, {},
            "only {:.0f}% of the change from the reference would survive rounding: the tuning is "
            "smaller than the format's step, so serve the adapter or the dense model instead",
            std::floor(100 * std::max(sample.update_products / sample.update_squares, 0.0)))));
  }
  if (contents.calibrated && !is_chosen &&
      sample.update_squares > most_update_for_old_activations * sample.value_squares) {
    findings.add(
        Code::copied_scales, contents.calibrated->location(),
        "the weights are far from the reference's, which may have been smoothed, so its scales of "
        "activations, such as {}, cannot fit them; use a reference with dynamic activations",
        quote(contents.calibrated->name));
  }
}

void check_copied_weights(const Contents& contents, const Resources& resources,
                          Findings& findings) {
  ViewList views;
  for (const OutputTensor* weight : contents.copied_weights)
    views.push_back({weight, {DType::F32}});
  if (views.empty()) return;
  AnomalyLog log;
  Engine(on_cpu(resources), Workload({&views, 1}), findings)
      .stream({&views, 1}, [&](const Chunk& chunk) { log.add(chunk); });
  for (const auto& [view, seen] : log.entries()) {
    if (seen.zero_scales > 0) findings.add(zero_scale_finding(*view.tensor));
    if (seen.overflows > 0) findings.add(overflow_finding(*view.tensor, DType::F32));
    if (seen.nans + seen.infinities > 0) findings.add(non_finite_finding(*view.tensor, seen));
  }
}

}  // namespace unquant::encode
