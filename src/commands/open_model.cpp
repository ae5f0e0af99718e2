#include "commands/open_model.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "engine/engine.h"

namespace unquant {
namespace {

/// Less output than this is made in the time that it takes to start a thread and warm its buffers.
constexpr u64 least_shared_bytes = MiB;

/// Runs that lie this far apart are read one by one, wherever they are stored and however.
constexpr u64 wide_gap_units = 4 * MiB;

/// In the page cache, a run of this many values is worth a read of its own.
constexpr u64 long_run_units = 512;

/// The wanted values of a tensor, as runs of one length in rising order.
class Runs {
 public:
  Runs(const Shape& shape, std::span<const AxisRange> axes) {
    if (axes.empty()) length_ = element_count(shape);
    u64 pitch = 1;
    for (size_t i = axes.size(); i-- > 0; pitch *= shape[i]) {
      const auto [first, count, step] = axes[i];
      first_ += first * pitch;
      if (count == 1) continue;
      if (outer_.empty() && step * pitch == length_) {
        length_ *= count;
      } else {
        outer_.push_back({count, step * pitch});
        count_ *= count;
      }
    }
  }

  u64 count() const { return count_; }
  u64 length() const { return length_; }
  Interval hull() const { return {first_, at(count_ - 1).end}; }

  Interval at(u64 index) const {
    u64 begin = first_;
    for (const auto& [count, stride] : outer_)
      begin += std::exchange(index, index / count) % count * stride;
    return {begin, begin + length_};
  }

  /// Copies what is wanted of a chunk to its place.
  void sift(const Chunk& chunk, u8* out) const {
    const u64 width = dtype_width(chunk.view.output.dtype);
    u64 index = 0;
    for (u64 above = count_; index < above;) {
      const u64 middle = index + (above - index) / 2;
      if (at(middle).end <= chunk.begin) {
        index = middle + 1;
      } else {
        above = middle;
      }
    }
    for (; index < count_ && at(index).begin < chunk.end; ++index) {
      const Interval run = at(index);
      const u64 begin = std::max(run.begin, chunk.begin);
      std::memcpy(out + (index * length_ + begin - run.begin) * width,
                  &chunk.bytes[(begin - chunk.begin) * width],
                  (std::min(run.end, chunk.end) - begin) * width);
    }
  }

 private:
  struct Axis {
    u64 count;
    u64 stride;
  };

  u64 first_ = 0;
  u64 length_ = 1;
  u64 count_ = 1;
  std::vector<Axis> outer_;  // The innermost first.
};

}  // namespace

OpenModel::OpenModel(const ConvertOptions& options, Findings& findings)
    : policy_(findings.policy()), resources_(options.resources) {
  resources_.device = Resources::Device::cpu;
  resources_.threads = resources_.usable_threads();
  ModelLoader loader(options.model);
  model_ = loader.load(options.source, findings);
  MergeReport merge;
  adapters_ = merge_adapters(options, *model_, loader, findings, merge);
  loader.finish(findings);
  if (findings.failed()) return;
  OutputTypes types(options.types);
  for (const ModelSet& set : model_->sets) {
    const std::vector<DType> dtypes = types.of(set);
    for (size_t i = 0; i < dtypes.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      tensors_.push_back({set.weights->qualified(tensor.name), &tensor, dtypes[i],
                          tensor.adapted() || is_far(tensor.first_codes().file->medium())});
    }
  }
  types.report_unused(findings);
}

Metadata OpenModel::metadata() const {
  return model_->sets.empty() ? Metadata() : dense_metadata(*model_->sets.front().weights);
}

void OpenModel::with_reader(const std::function<void(Reader&)>& use) const {
  std::unique_ptr<Reader> reader;
  if (const std::lock_guard lock(mutex_); !idle_readers_.empty()) {
    reader = std::move(idle_readers_.back());
    idle_readers_.pop_back();
  }
  if (!reader) reader = std::make_unique<Reader>();
  use(*reader);
  const std::lock_guard lock(mutex_);
  idle_readers_.push_back(std::move(reader));
}

void OpenModel::read(const OutputTensor& tensor, DType dtype, std::span<const AxisRange> axes,
                     u8* out) const {
  if (tensor.units() == 0 || std::ranges::count(axes, 0, &AxisRange::count) > 0) return;
  const ViewList views{view_as(tensor, dtype)};
  const View& view = views.front();
  const u64 width = dtype_width(dtype);
  const Runs runs(tensor.shape, axes);
  const u64 bytes = runs.count() * runs.length() * width;
  // Most of the time goes to the first touch of each page of the result.
  prefer_huge_pages(out, bytes);

  Workload workload({&views, 1});
  const u64 threads = std::clamp<u64>(bytes / least_shared_bytes, 1, resources_.threads);
  const bool is_at_hand = workload.source == Medium::memory &&
                          (workload.largest_matrix[0] == 0 || (threads == 1 && runs.count() == 1));
  // With no layout to plan for and no latency to hide, each thread reads a share by itself.
  const auto read_shares = [&] {
    const u64 units = bytes / width;
    const u64 share = round_up(ceil_div(units, threads), 4 * KiB);
    for_each_in_parallel(ceil_div(units, share), threads, [&](u64 i) {
      with_reader([&](Reader& reader) {
        for (u64 at = i * share, end = std::min(at + share, units); at < end;) {
          check_interrupt();
          const u64 begin = runs.at(at / runs.length()).begin + at % runs.length();
          const u64 count = std::min({end - at, runs.length() - at % runs.length(), 16 * MiB});
          check_dense_values(view, reader.read(view, {begin, begin + count}, out + at * width),
                             policy_);
          at += count;
        }
      });
    });
  };
  const auto stream = [&](Interval range) {
    const auto consume = [&](const Chunk& chunk) {
      check_dense_values(view, chunk.anomalies, policy_);
      runs.sift(chunk, out);
    };
    const ViewRange wanted{view, range.begin, range.end};
    if (range.size() * width < least_shared_bytes) {
      return with_reader([&](Reader& reader) {
        reader.open(wanted);
        while (const auto chunk = reader.next()) consume(*chunk);
      });
    }
    Findings unheard(policy_);
    workload.dense_bytes = range.size() * width;
    Engine(resources_, workload, unheard).stream(wanted, consume);
  };

  if (is_at_hand && (runs.count() == 1 || runs.length() >= long_run_units)) {
    read_shares();
  } else if (runs.hull().size() / runs.count() - runs.length() >= wide_gap_units) {
    for (u64 i = 0; i < runs.count(); ++i) stream(runs.at(i));
  } else {
    stream(runs.hull());
  }
  const Input* checked = nullptr;
  for (const StoredTensor* part : tensor.parts()) {
    if (std::exchange(checked, part->file) != part->file) part->file->check_unchanged();
  }
}

}  // namespace unquant
