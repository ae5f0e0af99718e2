#include "commands/quantize/shard_encoder.h"

#include <numeric>

#include "base/text.h"
#include "base/threads.h"
#include "commands/quantize/task_lists.h"
#include "engine/view.h"

namespace unquant::encode {
namespace {

/// Bytes for each element of a slab, at worst: as it is read and transposed, and its codes twice.
constexpr u64 bytes_per_slab_unit = 12;

/// For each worker that waits on far storage.
constexpr u64 far_worker_memory = 24 * MiB;

/// Bounds the open files, and the work that a crash loses.
constexpr size_t most_shards_at_once = 16;

/// What a survey has read should still be in the page cache when it is encoded.
constexpr u64 most_surveyed_units = 2 * GiB;

/// Enough to be worth mapping, or a read of its own. Far reads must be longer.
u64 ideal_tile_units(Medium medium) { return is_far(medium) ? 4 * MiB : MiB; }

/// Unmapping interrupts every other worker, so with more of them copying is the safer choice.
constexpr u64 most_mapping_workers = 4;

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

  void choose_spanning_scales(ScaleMode mode) {
    settled.new_scales = settled.old_scales;
    settled.treatments.resize(survey.peaks.size());
    const u64 parts = std::max<u64>(settled.old_globals.size(), 1);
    const u64 cells = survey.peaks.size() / parts;
    std::vector<float> old_scales(cells);
    for (u64 i = 0; i < parts; ++i) {
      const GlobalScales global = settled.global_scales(i);
      u8* stored = &settled.new_scales[i * settled.new_scales.size() / parts];
      read_scales(weight, stored, global.before, old_scales);
      const Surveys surveys{&survey.peaks[i * cells], &survey.old_peaks[i * cells],
                            &survey.outsiders[i * cells]};
      settled.refitted += choose_scales(weight, mode, surveys, old_scales, global, stored,
                                        std::span(settled.treatments).subspan(i * cells, cells));
    }
  }
};

/// What gives one tensor of a shard, or two of one weight. The numbers are offsets in the file.
struct ShardEncoder::Job {
  const View* view = nullptr;  ///< If it is only copied.
  Work* work = nullptr;
  size_t item = 0;  ///< The position in the shard of the tensor that it copies, or of the codes.
  std::optional<u64> codes{};
  std::optional<u64> scales{};
  std::optional<u64> globals{};

  /// Whether all of its bytes are settled.
  bool is_ready() const { return globals || (!codes && work->tiling.groups_span_tiles()); }
};

/// The jobs that make one shard.
struct ShardEncoder::Order {
  const PlannedFile* shard = nullptr;
  size_t position = 0;  ///< Among the shards that were asked for.
  std::map<size_t, Work> works;
  std::vector<Job> jobs;
  std::atomic<u64> unfinished_tasks = 0;
  std::atomic<u64> zero_scales = 0;
  AnomalyLog anomalies;
  std::mutex tally_mutex;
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
    if (weight.global_scale() && mode != ScaleMode::keep)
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

void ShardEncoder::start_workers(const Engine& engine) {
  for (const SetContents& set : contents_.sets) {
    for (const ModelSet* side : {set.dense, set.reference}) {
      if (!side) continue;
      for (const Shard& shard : side->weights->shards)
        medium_ = std::max(medium_, shard.file->medium());
    }
  }
  workers_ = engine.budget().threads;
  u64 memory = default_memory_per_thread;
  const u64 limit = resources_.memory_limit(
      std::max(workers_ * memory, is_far(medium_) ? far_readers * far_worker_memory : 0));
  if (is_far(medium_) && workers_ < far_readers) {
    // Each worker waits for its own reads, so there are more of them than processors.
    const u64 affordable = limit > 0 ? limit / far_worker_memory : far_readers;
    workers_ = std::clamp(affordable, workers_, far_readers);
    memory = far_worker_memory;
  }
  if (limit > 0) memory = std::max(limit / workers_, 64 * KiB);
  limits_.most_units = memory / bytes_per_slab_unit;
  limits_.ideal_units = std::min(ideal_tile_units(medium_), limits_.most_units);
  limits_.most_code_bytes = memory / 8 * 3;
  limits_.forced_rows = resources_.chunk_rows;
  while (encoders_.size() < workers_)
    encoders_.emplace_back(engine, mode_, findings_.policy(), workers_ <= most_mapping_workers);
}

ShardEncoder::Work& ShardEncoder::work_on(size_t weight, Order& order) const {
  return order.works.try_emplace(weight, contents_.weights[weight], limits_).first->second;
}

void ShardEncoder::list_jobs(const PlannedFile& shard, bool in_order, Order& order) const {
  std::vector<Job>& jobs = order.jobs;
  std::unordered_map<const Work*, size_t> job_of;
  for (size_t i = 0; i < shard.tensors.size(); ++i) {
    const u64 offset = shard.offsets[i];
    const auto found = contents_.products.find(shard.tensors[i].tensor);
    if (found == contents_.products.end()) {
      jobs.push_back({.view = &shard.tensors[i], .item = i, .codes = offset});
      continue;
    }
    const Product::Kind kind = found->second.kind;
    Work& work = work_on(found->second.weight, order);
    const bool alone =
        in_order || kind == Product::Kind::global_scales || work.tiling.groups_span_tiles();
    const size_t place = alone ? jobs.size() : job_of.try_emplace(&work, jobs.size()).first->second;
    if (place == jobs.size()) jobs.push_back({.work = &work});
    Job& job = jobs[place];
    (kind == Product::Kind::codes    ? job.codes
     : kind == Product::Kind::scales ? job.scales
                                     : job.globals) = offset;
    if (kind != Product::Kind::codes) continue;
    job.item = i;
    work.measured = true;
  }
}

void ShardEncoder::survey(std::span<Work* const> works, Order& order) {
  TaskCounts counts;
  counts.reserve(works.size());
  for (const Work* work : works) counts.push_back(work->tiling.count());
  for_each_task({&counts, 1}, workers_, [&](u64 worker, const TaskId& id) {
    Work& work = *works[id.item];
    TileEncoder& encoder = encoders_[worker];
    encoder.survey(work.weight, work.tiling, work.tiling.tile(id.task), work.settled, work.survey);
    order.zero_scales += encoder.take_zero_scales();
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
    if (peak == 0) continue;
    globals[i] = mode_ == ScaleMode::fresh
                     ? fit_global_scale(contents_.weights[weight], float_of(peak))
                     : widen_global_scale(contents_.weights[weight], globals[i], float_of(peak));
  }
  return globals;
}

u64 ShardEncoder::settle(Order& order) {
  std::map<size_t, Work>& works = order.works;
  const auto moves_global = [&](const Weight& weight) {
    return mode_ != ScaleMode::keep && weight.global_scale();
  };
  std::vector<size_t> own;
  std::set<std::string> parents;
  for (const auto& [index, work] : works) {
    own.push_back(index);
    if (moves_global(work.weight)) parents.insert(parent_module(work.weight));
  }
  for (const std::string& parent : parents) {
    for (const size_t sibling : siblings_.at(parent)) {
      if (!peaks_.contains(sibling)) work_on(sibling, order);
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
      work.survey.old_peaks.resize(work.survey.peaks.size());
      work.survey.outsiders.resize(work.survey.peaks.size());
    }
    if (!work.survey.peaks.empty() || !work.survey.global_peaks.empty()) surveyed.push_back(&work);
  }
  for_each_in_parallel(loaded.size(), workers_, [&](u64 i) {
    loaded[i]->settled.read_old_scales(loaded[i]->weight, loaded[i]->tiling);
  });
  survey(surveyed, order);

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
  return std::transform_reduce(surveyed.begin(), surveyed.end(), u64{0}, std::plus(),
                               [](const Work* work) { return work->weight.recipe().units(); });
}

void ShardEncoder::run(std::deque<Order>& orders, const Sink& put) {
  std::vector<TaskCounts> lists;
  for (Order& order : orders) {
    TaskCounts& counts = lists.emplace_back();
    for (const Job& job : order.jobs) {
      counts.push_back(job.view         ? ceil_div(job.view->tensor->units(), limits_.ideal_units)
                       : job.is_ready() ? 1
                                        : job.work->tiling.count());
      order.unfinished_tasks += counts.back();
    }
  }
  for_each_task(lists, workers_, [&](u64 worker, const TaskId& id) {
    Order& order = orders[id.list];
    perform(order, order.jobs[id.item], id.task, encoders_[worker], put);
    if (--order.unfinished_tasks == 0) close(order);
  });
}

void ShardEncoder::perform(Order& order, const Job& job, u64 task, TileEncoder& encoder,
                           const Sink& put) const {
  const auto give = [&](u64 offset, std::span<const u8> bytes, Anomalies seen = {}) {
    seen.zero_scales = order.zero_scales += encoder.take_zero_scales();
    put(order.position, offset, bytes, seen);
  };
  // What is copied, or is as REF has it, may hold NaN or infinity, and the user must hear of that.
  const auto give_values = [&](u64 offset, std::span<const u8> bytes) {
    const View& view = order.shard->tensors[job.item];
    const Anomalies seen = find_stored_anomalies(view, bytes);
    order.anomalies.add({{.view = view, .item = job.item}, bytes, seen});
    give(*job.codes + offset, bytes, seen);
  };
  if (job.view) {
    const u64 begin = task * limits_.ideal_units;
    const u64 end = std::min(begin + limits_.ideal_units, job.view->tensor->units());
    return give_values(begin * dtype_width(job.view->output.dtype),
                       encoder.copy(*job.view, {begin, end}));
  }
  Work& work = *job.work;
  if (job.globals)
    return give(*job.globals, store_global_scales(work.weight, work.settled.new_globals));
  if (job.is_ready()) return give(*job.scales, work.settled.new_scales);

  const Tile tile = work.tiling.tile(task);
  const EncodedTile encoded = encoder.encode(work.weight, work.tiling, tile, work.settled);
  if (job.scales) give(*job.scales + tile.scales.begin, encoded.scales);
  if (job.codes) give_values(tile.codes.begin, encoded.codes);
  const std::lock_guard lock(order.tally_mutex);
  if (job.codes) work.tally += encoded.tally;
}

void ShardEncoder::close(const Order& order) {
  for (const auto& [index, work] : order.works) {
    if (work.measured && work.weight.recipe().quantized())
      tallies_[index].emplace(work.tally).groups_refitted += work.settled.refitted;
    if (contents_.summary.input_bytes > kept_input_bytes) release_inputs(work.weight);
  }
  for (const auto& [view, seen] : order.anomalies.entries())
    findings_.add(non_finite_finding(*view.tensor, seen));
  if (order.zero_scales > 0) {
    findings_.add(Code::zero_scale, {order.shard->name.string()},
                  "it is made from weights that have a scale of zero");
  }
}

void ShardEncoder::make(std::span<const PlannedFile* const> shards, bool in_order,
                        const Engine& engine, const Sink& put) {
  start_workers(engine);
  try {
    make_in_turn(shards, in_order, put);
  } catch (...) {
    encoders_.clear();
    throw;
  }
  encoders_.clear();
}

void ShardEncoder::make_in_turn(std::span<const PlannedFile* const> shards, bool in_order,
                                const Sink& put) {
  // Far storage is too slow for a file's lock to matter, and a run that is stopped loses less.
  const size_t most_orders = in_order || is_far(medium_) ? 1 : most_shards_at_once;
  for (size_t next = 0; next < shards.size();) {
    std::deque<Order> orders;
    u64 surveyed = 0;
    while (next < shards.size() && orders.size() < most_orders && surveyed < most_surveyed_units) {
      Order& order = orders.emplace_back();
      order.shard = shards[next];
      order.position = next++;
      list_jobs(*order.shard, in_order, order);
      surveyed += settle(order);
    }
    run(orders, put);
  }
}

}  // namespace unquant::encode
