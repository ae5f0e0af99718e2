#include "engine/budget.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <unordered_set>

#include "base/text.h"
#include "engine/encode/tiling.h"
#include "engine/job.h"
#include "kernels/cuda/runtime.h"
#include "storage/files.h"

namespace unquant {
namespace {

/// CPUs by the quota of one cgroup folder, of either version; `UINT64_MAX` if it sets none.
u64 quota_of(const Path& group) {
  std::string line = first_line(group / "cpu.max");
  if (line.empty())
    line = first_line(group / "cpu.cfs_quota_us") + " " + first_line(group / "cpu.cfs_period_us");
  const size_t space = line.find(' ');
  const auto quota = parse_count(line.substr(0, space));
  const u64 period = parse_count(line.substr(space + 1)).value_or(0);
  return quota && period > 0 ? ceil_div(*quota, period) : UINT64_MAX;
}

/// Likewise, its bytes of memory.
u64 memory_of(const Path& group) {
  std::string line = first_line(group / "memory.max");
  if (line.empty()) line = first_line(group / "memory.limit_in_bytes");
  return parse_count(line).value_or(UINT64_MAX);
}

/// The least that the process's cgroups and their ancestors allow of what `controller` limits.
u64 cgroup_limit(std::string_view controller, u64 (*limit_of)(const Path&)) {
  u64 least = UINT64_MAX;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const auto fields = split(line, ':');
    const bool unified = line.starts_with("0::");
    if (!unified && (fields.size() < 3 || !is_among(controller, split(fields[1], ',')))) continue;
    const Path mount = Path("/sys/fs/cgroup") / (unified ? "" : controller);
    Path group = Path(line.substr(std::min(line.find('/'), line.size()))).relative_path();
    for (; !group.empty(); group = group.parent_path())
      least = std::min(least, limit_of(mount / group));
    least = std::min(least, limit_of(mount));
  }
  return least;
}

u64 available_cpus() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  const u64 cpus =
      known ? static_cast<u64>(CPU_COUNT(&allowed)) : std::thread::hardware_concurrency();
  return std::max<u64>(std::min(cpus, cgroup_limit("cpu", quota_of)), 1);
}

u64 most_workers() {
  constexpr u64 shared_files = 96;  // The pool of inputs, the shards being filled, and some spare.
  constexpr u64 files_per_worker = 2;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) files.rlim_cur = RLIM_INFINITY;
  const u64 spare = files.rlim_cur - std::min<u64>(files.rlim_cur, shared_files);
  return std::clamp<u64>(spare / files_per_worker, 1, 1024);
}

}  // namespace

u64 Resources::memory_limit(u64 wanted) const {
  // The other half is for headers, the program itself and dirty pages.
  static const u64 affordable = cgroup_limit("memory", memory_of) / 2;
  if (max_memory > 0) return max_memory;
  return wanted > affordable ? affordable : 0;
}

u64 Resources::usable_threads() const {
  return std::min(threads > 0 ? threads : available_cpus(), most_workers());
}

namespace {

constexpr u64 least_memory_per_reader = 64 * KiB;

/// What one reader may use, and how much that comes to.
struct Allotment {
  ReadLimits limits;
  u64 bytes;
};

Allotment cpu_share(u64 slice_bytes, u64 chunk_bytes) {
  return {{slice_bytes, chunk_bytes}, slice_bytes + chunk_bytes};
}

/// A GPU decoder holds two of everything, each with up to a quarter to spare.
Allotment gpu_share(u64 memory) {
  return {{memory / 8, memory / 8, cuda::ideal_chunk_bytes}, memory / 8 * 5};
}

FetchLimits pace_for(Medium source) {
  if (source == Medium::memory) return {.batch_bytes = MiB, .read_bytes = 2 * MiB};
  return {.batch_bytes = large_read_bytes,
          .read_bytes = large_read_bytes,
          .readers = is_far(source) ? far_readers : 2,
          .ahead_bytes = is_far(source) ? far_memory : 4 * large_read_bytes};
}

class Divider {
 public:
  Divider(const Resources& resources, u64 threads, const Workload& workload, bool gpu)
      : workload_(workload),
        gpu_(gpu),
        readers_per_thread_((encodes() ? 1 : workload.sides) * workload.widest_band) {
    const u64 usual = threads * default_memory_per_thread;
    const bool far = is_far(workload.source);
    // Besides its own buffers, an encoder needs the batches of its reference.
    encoder_bytes_ =
        std::min(workload.encoder_bytes, far ? most_far_encoder_bytes : most_encoder_bytes);
    const u64 reference = encodes() ? threads * large_read_bytes : 0;
    const u64 batches = reference + (far ? std::max(far_memory, matrices()) : 0);
    const u64 limit = resources.memory_limit(usual + batches + threads * encoder_bytes_);
    memory_ = limit > 0 ? limit : usual;
    budget_.threads =
        std::clamp<u64>(memory_ / readers_per_thread_ / least_memory_per_reader, 1, threads);
    memory_ = std::max(memory_, readers_per_thread_ * least_memory_per_reader);
    if (limit > 0) {
      encoder_bytes_ = std::min(encoder_bytes_, memory_ / budget_.threads / 8 * 3);
      memory_ -= budget_.threads * encoder_bytes_;
    } else {
      extra_ = batches;
    }
    budget_.fetch = pace_for(workload.source);
    budget_.fetch.sides = workload.sides;
  }

  Budget divide() {
    FetchLimits& fetch = budget_.fetch;
    const bool one_is_enough =
        workload_.source == Medium::web || workload_.writing == Writing::direct;
    fetch.lanes = one_is_enough
                      ? 1
                      : std::clamp<u64>(workload_.lists, 1, std::min(budget_.threads, most_lanes));
    set_blocks();
    const Allotment share = choose_share();
    budget_.read = share.limits;
    budget_.read.batch_bytes = share.limits.slice_bytes;
    budget_.read.encoder_bytes = encoder_bytes_;

    const u64 lane = lane_bytes(share);
    const bool whole = matrices() < lane - lane / 16 * (workload_.sides - 1);
    for (u64 side = 0; side < workload_.sides; ++side) {
      const u64 bytes = whole ? workload_.largest_matrix[side] + part_for(side, lane - matrices())
                              : part_for(side, lane);
      // Batches round up to sectors, so even a tiny job needs some room.
      fetch.lane_bytes[side] = std::min(bytes, 4 * workload_.stored_bytes + MiB);
    }
    const u64 workers = ceil_div(budget_.threads, fetch.lanes);
    const u64 at_once = std::max(workers, fetch.readers / fetch.lanes) + 1;
    fetch.batch_bytes =
        std::clamp(lane / workload_.sides / at_once, 2 * sector_bytes, fetch.batch_bytes);
    fetch.read_bytes = std::clamp(lane / at_once, least_direct_bytes, fetch.read_bytes);
    fetch.claim_units = claim_units();
    fetch.drop_cache = workload_.stored_bytes > cached_input_bytes;
    return budget_;
  }

 private:
  bool encodes() const { return workload_.encoder_bytes > 0; }
  u64 readers() const { return budget_.threads * readers_per_thread_; }
  u64 matrices() const { return workload_.largest_matrix[0] + workload_.largest_matrix[1]; }
  u64 write_bytes() const { return budget_.blocks * budget_.block_bytes; }

  u64 lane_bytes(const Allotment& share) const {
    const u64 taken = std::min(memory_, write_bytes() + readers() * share.bytes);
    return (memory_ - taken + extra_) / budget_.fetch.lanes;
  }

  /// New values are larger than their reference, and a far source would have to send them twice if
  /// they could not stay between a survey and the encoding.
  u64 part_for(u64 side, u64 bytes) const {
    if (!encodes() || !is_far(workload_.source)) return bytes / workload_.sides;
    return bytes / 4 * (side == 0 ? 3 : 1);
  }

  /// More blocks than lanes, since each lane may hold one that is only partly filled.
  void set_blocks() {
    if (workload_.writing == Writing::anywhere) return;
    const u64 ideal = workload_.writing == Writing::direct ? direct_block_bytes : cpu_chunk_bytes;
    // An encoder fills the codes, the scales and the other tensors of a file side by side.
    const u64 least = (encodes() ? 8 : 2) * (budget_.fetch.lanes + 1);
    budget_.block_bytes =
        std::clamp(round_down(memory_ / 4 / least, sector_bytes), sector_bytes, ideal);
    budget_.blocks = std::max(least, std::min(memory_ / 4, GiB) / budget_.block_bytes);
  }

  /// Tries to leave each lane room for a whole transposed matrix: with less for the workers, and
  /// then with fewer lanes. Passes over what is cached cost less than giving up a lane does.
  Allotment choose_share() {
    const u64 each = memory_ / readers();
    const Allotment usual = gpu_ ? gpu_share(each) : cpu_share(each / 8, each / 8);
    // By default, these 2.75 MiB are all that a 30.6 MB matrix leaves of a thread's memory.
    const Allotment lean = cpu_share(each / 32, each / 128 * 7);
    const bool may_be_lean = !gpu_ && 64 * workload_.longest_strip <= lean.limits.slice_bytes;
    for (u64& lanes = budget_.fetch.lanes;; --lanes) {
      if (matrices() < lane_bytes(usual)) return usual;
      if (may_be_lean && matrices() < lane_bytes(lean)) return lean;
      if (lanes == 1 || workload_.source == Medium::memory) return usual;
    }
  }

  /// Enough claims for all workers even in a small job, and no more in hand than blocks can take.
  u64 claim_units() const {
    u64 units = std::min(4 * MiB, workload_.dense_bytes / 8 / budget_.threads);
    if (write_bytes() > 0) units = std::min(units, write_bytes() / 4 / budget_.threads);
    return std::max(units, 4 * KiB);
  }

  const Workload& workload_;
  bool gpu_;
  u64 readers_per_thread_;
  u64 memory_ = 0;
  u64 encoder_bytes_ = 0;
  u64 extra_ = 0;  // For batches alone.
  Budget budget_;
};

/// The memory that a batch needs for a whole matrix of each segment; 0 unless one is transposed.
u64 whole_matrix_bytes(const Band& band) {
  if (!is_scattered(band)) return 0;
  u64 bytes = 0;
  for (const Segment& segment : band.segments) {
    for (const StoredTensor* part : segment.recipe.parts)
      bytes +=
          part->bytes / std::max<u64>(segment.recipe.matrices, 1) + BatchLayout::large_overhead;
  }
  return bytes;
}

void add_input(Workload& workload, size_t side, const View& view) {
  if (!view.verbatim) workload.decoded_bytes += view.bytes();
  workload.stored_bytes += view.tensor->stored_bytes();
  const std::vector<Segment>& segments = view.tensor->segments;
  for (auto first = segments.begin(), next = first; next != segments.end();) {
    const Segment& segment = *next++;
    const Recipe& recipe = segment.recipe;
    workload.source = std::max(workload.source, recipe.codes().file->medium());
    if (recipe.transposed) workload.longest_strip = std::max(workload.longest_strip, recipe.rows);
    if (!segment.ends_band) continue;
    const Band band{{std::exchange(first, next), next}};
    workload.widest_band = std::max<u64>(workload.widest_band, band.segments.size());
    workload.largest_matrix[side] =
        std::max(workload.largest_matrix[side], whole_matrix_bytes(band));
  }
}

/// The new values are on the first side, and the reference's codes and scales on the second.
void add_encoding(Workload& workload, const Encoding& encoding) {
  workload.sides = 2;
  workload.encoder_bytes = std::max(workload.encoder_bytes, encode::Tiling::wanted_bytes(encoding));
  for (const Encoding::Source& source : encoding.sources) {
    const OutputTensor& dense = *source.dense;
    workload.source = std::max(workload.source, dense.first_codes().file->medium());
    // A tensor that is fused from many weights is counted once.
    if (source.segment->offset == 0) add_input(workload, 0, view_as(dense, encoding.dtype));
  }
}

}  // namespace

Workload::Workload(std::span<const ViewList> views, std::span<const ViewList> twins)
    : lists(views.size()), sides(twins.empty() ? 1 : 2) {
  std::unordered_set<const Encoding*> counted;
  for (const ViewList& list : views) {
    for (const View& view : list) {
      ++tensors;
      dense_bytes += view.bytes();
      add_input(*this, 0, view);
      if (view.encoding && counted.insert(view.encoding).second)
        add_encoding(*this, *view.encoding);
    }
  }
  for (const ViewList& list : twins) {
    for (const View& view : list) add_input(*this, 1, view);
  }
}

Budget divide_memory(const Resources& resources, u64 threads, const Workload& workload, bool gpu) {
  // Workers compute, and other threads wait for storage. More workers than CPUs would only evict
  // each other's chunks from the cache, and be paused while they hold a file's lock.
  if (workload.dense_bytes > least_crowded_bytes && !gpu)
    threads = std::min(threads, available_cpus());
  Budget budget = Divider(resources, threads, workload, gpu).divide();
  budget.read.chunk_rows = resources.chunk_rows;
  return budget;
}

}  // namespace unquant
