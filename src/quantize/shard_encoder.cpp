#include "quantize/shard_encoder.h"

#include <numeric>

#include "core/interrupt.h"
#include "core/parallel.h"
#include "core/text.h"

namespace unquant::encode {
namespace {

/// Bytes for each element of a slab, at worst: as it is read and transposed, and its codes twice.
constexpr u64 bytes_per_slab_unit = 12;

/// For each worker that waits on far storage.
constexpr u64 far_worker_memory = 24 * MiB;

/// So that the surveys of weights that belong to no shard in hand stay small.
constexpr size_t weights_reviewed_at_once = 256;

/// What is in memory is used while it is in the second-level cache. Farther reads must be longer.
u64 ideal_tile_units(Medium medium) {
  return medium == Medium::memory ? 128 * KiB : medium == Medium::disk ? MiB : 4 * MiB;
}

/// Smaller inputs stay cached for the next command; larger ones would only evict other things.
constexpr u64 kept_input_bytes = 4 * GiB;

void release_inputs(const Weight& weight) {
  const auto release = [](const StoredTensor& tensor) {
    tensor.file->release(tensor.offset, tensor.bytes);
  };
  release(weight.recipe().codes());
  for (const Source& source : weight.sources) {
    // A fused tensor goes with the first of its weights.
    if (source.segment->offset == 0) release(source.dense->first_codes());
  }
}

/// "a.mlp." for "a.mlp.up_proj.weight", and for a stack of experts "a.mlp.up_proj" too.
std::string parent_module(const Weight& weight) {
  const std::string_view codes = weight.recipe().codes().name;
  std::string_view module = module_of(codes);
  if (!module.empty() && last_component(codes).starts_with("weight"))
    module = module_of(module.substr(0, module.size() - 1));
  return weight.set->qualified(module);
}

}  // namespace

/// A weight while one shard is made.
struct ShardEncoder::Work {
  Work(const Weight& of, const TileLimits& limits) : weight(of), tiling(of, limits) {}

  const Weight& weight;
  Tiling tiling;
  Settled settled;
  Survey survey;
  bool measured = false;  ///< Some job encodes its codes, and sums this:
  Tally tally;

  void read_old_scales() {
    if (weight.global_scale()) settled.old_globals = read_global_scales(weight);
    if (!tiling.groups_span_tiles()) return;
    const StoredTensor& tensor = *weight.scales()->tensor;
    settled.old_scales.resize(tensor.bytes);
    tensor.file->read(tensor.offset, settled.old_scales);
  }

  void choose_spanning_scales(ScaleMode mode) {
    settled.new_scales = settled.old_scales;
    settled.treatments.resize(survey.peaks.size());
    const std::vector<float>& globals =
        settled.new_globals.empty() ? settled.old_globals : settled.new_globals;
    const u64 parts = std::max<u64>(globals.size(), 1);
    const u64 cells = survey.peaks.size() / parts;
    for (u64 i = 0; i < parts; ++i) {
      settled.refitted +=
          choose_scales(weight, mode, {&survey.peaks[i * cells], &survey.marks[i * cells]},
                        globals.empty() ? 1 : globals[i],
                        &settled.new_scales[i * settled.new_scales.size() / parts],
                        std::span(settled.treatments).subspan(i * cells, cells));
    }
  }
};

/// What gives one tensor of a shard, or two of one weight. The numbers are offsets in the file.
struct ShardEncoder::Job {
  const View* view = nullptr;  ///< If it is only copied.
  Work* work = nullptr;
  bool measures = false;
  std::optional<u64> codes{};
  std::optional<u64> scales{};
  std::optional<u64> globals{};

  /// Whether all of its bytes are settled.
  bool is_ready() const { return globals || (!measures && work->tiling.groups_span_tiles()); }
};

ShardEncoder::ShardEncoder(const Contents& contents, const Checkpoint& reference, ScaleMode mode,
                           const Resources& resources, Findings& findings)
    : contents_(contents),
      reference_(reference),
      mode_(mode),
      resources_(resources),
      findings_(findings),
      tallies_(contents.weights.size()) {
  for (size_t i = 0; i < contents.weights.size(); ++i) {
    const Weight& weight = contents.weights[i];
    if (weight.global_scale() && mode == ScaleMode::fresh)
      siblings_[parent_module(weight)].push_back(i);
  }
}

void ShardEncoder::add_settings(Hash& hash) const {
  hash.add(static_cast<u64>(mode_));
  for (const Weight& weight : contents_.weights) {
    for_each_field(weight.recipe(), [&]<class Value>(const char* /*name*/, const Value& value) {
      if constexpr (std::is_same_v<Value, u64>) hash.add(value);
    });
    for (const Source& source : weight.sources) {
      const Segment& segment = *source.segment;
      for (const u64 number : {segment.first, segment.offset, segment.run, segment.stride})
        hash.add(number);
    }
    hash.add(static_cast<u64>(weight.scheme.fit));
    hash.add(bits_of(weight.scheme.alphabet.top));
  }
}

std::vector<const OutputTensor*> ShardEncoder::inputs_of(const View& view) const {
  std::vector<const OutputTensor*> inputs;
  if (const auto product = contents_.products.find(view.tensor);
      product != contents_.products.end()) {
    for (const Source& source : contents_.weights[product->second.weight].sources)
      inputs.push_back(source.dense);
  }
  return inputs;
}

void ShardEncoder::set_limits(const Engine& engine) {
  if (!encoders_.empty()) return;
  for (const SetContents& set : contents_.sets) {
    for (const ModelSet* side : {set.dense, set.reference}) {
      if (!side) continue;
      for (const Shard& shard : side->weights->shards)
        medium_ = std::max(medium_, shard.file->medium());
    }
  }
  workers_ = engine.budget().threads;
  u64 memory = default_memory_per_thread;
  if (is_far(medium_) && workers_ < far_readers) {
    // Each worker waits for its own reads, so there are more of them than processors.
    const u64 affordable =
        resources_.max_memory > 0 ? resources_.max_memory / far_worker_memory : far_readers;
    workers_ = std::clamp(affordable, workers_, far_readers);
    memory = far_worker_memory;
  }
  if (resources_.max_memory > 0) memory = std::max(resources_.max_memory / workers_, 64 * KiB);
  limits_.most_units = memory / bytes_per_slab_unit;
  limits_.ideal_units = std::min(ideal_tile_units(medium_), limits_.most_units);
  limits_.most_code_bytes = memory / 8 * 3;
  limits_.forced_rows = resources_.chunk_rows;
  while (encoders_.size() < workers_)
    encoders_.emplace_back(engine, mode_, findings_.policy(), zero_scales_);
}

void ShardEncoder::for_each_task(std::span<const u64> counts,
                                 const std::function<void(TileEncoder&, size_t, u64)>& perform) {
  std::vector<u64> ends(counts.size());
  std::partial_sum(counts.begin(), counts.end(), ends.begin());
  const u64 total = ends.empty() ? 0 : ends.back();
  std::atomic<u64> next = 0;
  const u64 workers = std::min(workers_, total);
  for_each_in_parallel(workers, workers, [&](u64 worker) {
    for (u64 task = next++; task < total; task = next++) {
      check_interrupt();
      const auto item = static_cast<size_t>(std::ranges::upper_bound(ends, task) - ends.begin());
      perform(encoders_[worker], item, task - (ends[item] - counts[item]));
    }
  });
}

ShardEncoder::Work& ShardEncoder::work_on(size_t weight, std::map<size_t, Work>& works) const {
  return works.try_emplace(weight, contents_.weights[weight], limits_).first->second;
}

std::vector<ShardEncoder::Job> ShardEncoder::list_jobs(const PlannedFile& shard, bool in_order,
                                                       std::map<size_t, Work>& works) const {
  std::vector<Job> jobs;
  std::unordered_map<const Work*, size_t> job_of;
  for (size_t i = 0; i < shard.tensors.size(); ++i) {
    const u64 offset = shard.offsets[i];
    const auto found = contents_.products.find(shard.tensors[i].tensor);
    if (found == contents_.products.end()) {
      jobs.push_back({.view = &shard.tensors[i], .codes = offset});
      continue;
    }
    const Product::Kind kind = found->second.kind;
    Work& work = work_on(found->second.weight, works);
    const bool alone =
        in_order || kind == Product::Kind::global_scales || work.tiling.groups_span_tiles();
    const size_t place = alone ? jobs.size() : job_of.try_emplace(&work, jobs.size()).first->second;
    if (place == jobs.size()) jobs.push_back({.work = &work});
    Job& job = jobs[place];
    (kind == Product::Kind::codes    ? job.codes
     : kind == Product::Kind::scales ? job.scales
                                     : job.globals) = offset;
    if (kind == Product::Kind::codes) job.measures = work.measured = true;
  }
  return jobs;
}

void ShardEncoder::survey(std::span<Work* const> works) {
  std::vector<u64> counts;
  counts.reserve(works.size());
  for (const Work* work : works) counts.push_back(work->tiling.count());
  for_each_task(counts, [&](TileEncoder& encoder, size_t item, u64 task) {
    Work& work = *works[item];
    encoder.survey(work.weight, work.tiling, work.tiling.tile(task), work.settled, work.survey);
  });
}

/// Servers fuse the weights of one parent, so those that share a global scale must go on doing so.
std::vector<float> ShardEncoder::fit_globals(size_t weight,
                                             std::span<const float> old_globals) const {
  std::vector<float> globals(old_globals.begin(), old_globals.end());
  for (size_t i = 0; i < globals.size(); ++i) {
    u32 peak = 0;
    for (const size_t sibling : siblings_.at(parent_module(contents_.weights[weight]))) {
      const Peaks& peaks = peaks_.at(sibling);
      if (peaks.globals.size() == globals.size() && peaks.globals[i] == globals[i])
        peak = std::max(peak, peaks.bits[i]);
    }
    if (peak > 0) globals[i] = fit_global_scale(contents_.weights[weight], float_of(peak));
  }
  return globals;
}

void ShardEncoder::settle(std::map<size_t, Work>& works) {
  const auto moves_global = [&](const Weight& weight) {
    return mode_ == ScaleMode::fresh && weight.global_scale();
  };
  std::vector<size_t> own;
  std::set<std::string> parents;
  for (const auto& [index, work] : works) {
    own.push_back(index);
    if (moves_global(work.weight)) parents.insert(parent_module(work.weight));
  }
  for (const std::string& parent : parents) {
    for (const size_t sibling : siblings_.at(parent)) {
      if (!peaks_.contains(sibling)) work_on(sibling, works);
    }
  }

  std::vector<Work*> loaded;
  std::vector<Work*> surveyed;
  for (auto& [index, work] : works) {
    const bool spanning = work.tiling.groups_span_tiles();
    if (spanning || work.weight.global_scale()) loaded.push_back(&work);
    if (moves_global(work.weight) && !peaks_.contains(index))
      work.survey.global_peaks.resize(work.weight.global_scale()->matrices);
    if (spanning && mode_ != ScaleMode::keep) {
      work.survey.peaks.resize(work.weight.scales()->tensor->elements());
      work.survey.marks.resize(work.survey.peaks.size());
    }
    if (!work.survey.peaks.empty() || !work.survey.global_peaks.empty()) surveyed.push_back(&work);
  }
  for_each_in_parallel(loaded.size(), workers_, [&](u64 i) { loaded[i]->read_old_scales(); });
  survey(surveyed);

  for (auto& [index, work] : works) {
    if (!work.survey.global_peaks.empty())
      peaks_[index] = {work.settled.old_globals, work.survey.global_peaks};
  }
  for (const size_t index : own) {
    Work& work = works.at(index);
    if (moves_global(work.weight))
      work.settled.new_globals = fit_globals(index, work.settled.old_globals);
    if (!work.survey.peaks.empty()) work.choose_spanning_scales(mode_);
  }
}

void ShardEncoder::run(std::span<const Job> jobs, const Sink& put) {
  std::vector<u64> counts;
  counts.reserve(jobs.size());
  for (const Job& job : jobs) {
    counts.push_back(job.view         ? ceil_div(job.view->tensor->units(), limits_.ideal_units)
                     : job.is_ready() ? 1
                                      : job.work->tiling.count());
  }
  std::mutex mutex;
  for_each_task(counts, [&](TileEncoder& encoder, size_t item, u64 task) {
    const Job& job = jobs[item];
    if (job.view) {
      const u64 begin = task * limits_.ideal_units;
      const u64 end = std::min(begin + limits_.ideal_units, job.view->tensor->units());
      return put(*job.codes + begin * dtype_width(job.view->output.dtype),
                 encoder.copy(*job.view, {begin, end}));
    }
    Work& work = *job.work;
    if (job.globals)
      return put(*job.globals, store_global_scales(work.weight, work.settled.new_globals));
    if (job.is_ready()) return put(*job.scales, work.settled.new_scales);

    const Tile tile = work.tiling.tile(task);
    const EncodedTile encoded = encoder.encode(work.weight, work.tiling, tile, work.settled);
    if (job.scales) put(*job.scales + tile.scales.begin, encoded.scales);
    if (job.codes) put(*job.codes + tile.codes.begin, encoded.codes);
    const std::lock_guard lock(mutex);
    if (job.measures) work.tally += encoded.tally;
  });
}

void ShardEncoder::record(const std::map<size_t, Work>& works) {
  for (const auto& [index, work] : works) {
    if (!work.measured || !work.weight.recipe().quantized()) continue;
    tallies_[index].emplace(work.tally).groups_refitted += work.settled.refitted;
  }
}

Anomalies ShardEncoder::make(const PlannedFile& shard, bool in_order, const Engine& engine,
                             const Sink& put) {
  set_limits(engine);
  zero_scales_ = 0;
  std::map<size_t, Work> works;
  const std::vector<Job> jobs = list_jobs(shard, in_order, works);
  settle(works);
  run(jobs, put);
  record(works);
  if (contents_.summary.input_bytes > kept_input_bytes) {
    for (const auto& [index, work] : works) release_inputs(work.weight);
  }
  if (zero_scales_ > 0) {
    findings_.add(Code::zero_scale, {shard.name.string()},
                  "it is made from weights that have a scale of zero");
  }
  return {.zero_scales = zero_scales_};
}

/// Under --strict a lost update must stop publishing, also if other runs have written the shards.
void ShardEncoder::review(const Engine& engine) {
  if (findings_.policy().tolerates(Code::update_lost)) return;
  set_limits(engine);
  for (size_t index = 0; index < tallies_.size();) {
    std::map<size_t, Work> works;
    std::vector<Job> jobs;
    for (; index < tallies_.size() && jobs.size() < weights_reviewed_at_once; ++index) {
      if (tallies_[index] || !contents_.weights[index].recipe().quantized()) continue;
      jobs.push_back({.work = &work_on(index, works), .measures = true});
      jobs.back().work->measured = true;
    }
    settle(works);
    run(jobs, {});
    record(works);
  }
  if (auto finding = find_lost_update()) throw Error(std::move(*finding));
}

std::optional<Finding> ShardEncoder::find_lost_update() const {
  Tally total;
  for (const std::optional<Tally>& tally : tallies_) total += tally.value_or(Tally{});
  if (!(total.update_kept() < least_update_kept)) return std::nullopt;
  return make_finding(Code::update_lost, {},
                      "only {:.0f}% of the change from the reference survives rounding: the tuning "
                      "is smaller than the "
                      "format's step, so serve the adapter or the dense model instead",
                      std::floor(100 * std::max(total.update_kept(), 0.0)));
}

}  // namespace unquant::encode
