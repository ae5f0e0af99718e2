#include "commands/quantize/preflight.h"

#include <cmath>
#include <numbers>

#include "base/hash.h"
#include "base/text.h"
#include "base/threads.h"
#include "engine/encode/sampling.h"
#include "engine/engine.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// The plain kernel takes a few milliseconds for these, and they put each ratio within about 1%.
constexpr u64 sampled_units = 256 * KiB;
constexpr u64 least_sampled_units = 128;
constexpr u64 first_sampled_weights = 256;
constexpr u64 first_permuted_weights = 16;

/// About what one thread takes while it samples.
constexpr u64 sampling_bytes = 24 * MiB;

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

/// How many weights a trial may read whole.
constexpr size_t most_whole_weights = 2;

/// An update that is smaller than this, beside the weights, is only the rounding of F32.
constexpr double least_update = 0x1p-20;

/// The squared error with an update may exceed that of leaving it out by this share. A value at the
/// top of its group that grows by a hair doubles a scale of MXFP4, and so costs far more.
constexpr double most_harm = 0.25;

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

/// What `take(weight, spot)` has given.
template <class Sample>
struct Taken {
  const Encoding* weight;
  Spot spot;
  Sample sample;
};

template <class Sample>
using Samples = std::vector<Taken<Sample>>;

/// An update may leave parts of a weight alone, such as the keys in fused attention. So each weight
/// is sampled at another place, and steps of the golden ratio spread those evenly.
double place_in_weight(u64 number) {
  return std::fmod(0.49 + static_cast<double>(number) * std::numbers::phi, 1);
}

template <class Sample>
Samples<Sample> sample_weights(std::span<const Encoding* const> weights, const Resources& resources,
                               const auto& take) {
  const bool any_far = std::ranges::any_of(weights, [](const Encoding* weight) {
    return is_far(std::max(weight->recipe().codes().file->medium(),
                           weight->sources.front().dense->first_codes().file->medium()));
  });
  u64 threads = any_far ? far_readers : resources.usable_threads();
  if (const u64 limit = resources.memory_limit(threads * sampling_bytes))
    threads = std::clamp<u64>(limit / sampling_bytes, 1, threads);
  Samples<Sample> samples(weights.size());
  for_each_in_parallel(weights.size(), threads, [&](u64 i) {
    const Spot spot{std::max(sampled_units / weights.size(), least_sampled_units),
                    place_in_weight(i)};
    samples[i] = {weights[i], spot, take(*weights[i], spot)};
  });
  return samples;
}

/// A tuning may touch few weights, such as the attention of a model that is nearly all experts.
/// So the sample widens until it meets a change.
template <class Sample>
Samples<Sample> sample_model(const Contents& contents, bool (*is_wanted)(const Encoding&),
                             const Resources& resources, const auto& take) {
  const u64 at_first = std::ranges::any_of(contents.weights, is_permuted) ? first_permuted_weights
                                                                          : first_sampled_weights;
  const auto has_changed = [](const auto& each) { return each.sample.update_squares > 0; };
  for (u64 count = at_first;; count *= 16) {
    auto samples =
        sample_weights<Sample>(choose_weights(contents, count, is_wanted), resources, take);
    if (samples.size() < count || std::ranges::any_of(samples, has_changed)) return samples;
  }
}

UpdateTrial try_adapters(const Contents& contents, const Resources& resources,
                         const Policy& policy) {
  auto trials = sample_model<UpdateTrial>(
      contents, has_updated_codes, resources, [&](const Encoding& weight, Spot spot) {
        return try_update(weight, spot, WideScales::from_sample, policy);
      });
  if (std::ranges::any_of(trials, [](const auto& each) { return has_wide_scale(*each.weight); })) {
    // Scales from a sample are not the real ones, so those trials tell only how large each update
    // is. The weights with the largest are tried again, and stand for all.
    std::ranges::stable_sort(trials, std::greater(),
                             [](const auto& each) { return each.sample.update_squares; });
    trials.resize(std::min(trials.size(), most_whole_weights));
    for (auto& [weight, spot, trial] : trials)
      trial =
          try_update(*weight, {sampled_units, spot.place}, WideScales::from_whole_weight, policy);
  }
  UpdateTrial total;
  for (const auto& each : trials) total += each.sample;
  return total;
}

bool is_surely_below(const Estimate& estimate, double bound) {
  return estimate.sum + standard_errors_of_doubt * std::sqrt(estimate.variance) < bound;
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
  const auto take = [&](const Encoding& weight, Spot spot) {
    return sample_weight(weight, spot, findings.policy());
  };
  UpdateSample sample;
  for (const auto& each : sample_model<UpdateSample>(contents, follows_reference, resources, take))
    sample.add(each.sample, 1);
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

void judge_adapters(const Contents& contents, const Resources& resources, Findings& findings) {
  const UpdateTrial trial = try_adapters(contents, resources, findings.policy());
  if (trial.update_squares <= least_update * least_update * trial.value_squares) return;
  if (is_surely_below(trial.update_products, least_update_kept * trial.update_squares)) {
    findings.add(lost_update("the adapter's update",
                             trial.update_products.sum / trial.update_squares,
                             "; or use a scheme with more bits, or the unquantized base"));
  } else if (is_surely_below(trial.gain, -most_harm * trial.error_squares)) {
    findings.add(Code::update_lost, {},
                 "the adapter's update would change scales, and rounding again would cost more "
                 "than leaving the update out; serve the adapter or the dense model instead, or "
                 "use a scheme with more bits");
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
