#include "engine/encode/jobs.h"

#include <algorithm>

#include "base/threads.h"
#include "engine/encode/work.h"
#include "engine/engine.h"

namespace unquant::encode {
namespace {

/// Scales of up to this size come with every batch of their weight, since any task may be the first
/// to need them.
constexpr u64 small_scales_bytes = 64 * KiB;

/// Bounds the time that is spent on trying one batch for the jobs of a weight.
constexpr size_t most_followers = 32;

Chunk chunk_of(const ViewRange& output, u64 offset, std::span<const u8> bytes) {
  const u64 width = dtype_width(output.view.output.dtype);
  return {{output.view, offset / width, (offset + bytes.size()) / width, output.list, output.item},
          bytes};
}

bool is_cached(const Input* file) { return file->medium() == Medium::memory; }

/// Whether two weights take turns in the rows of one tensor, as fused gate and up projections may.
bool share_rows(const Encoding& a, const Encoding& b) {
  const Segment& first = *a.sources.front().segment;
  const Segment& second = *b.sources.front().segment;
  return a.sources.front().dense == b.sources.front().dense && first.run < first.stride &&
         first.offset / first.stride == second.offset / first.stride;
}

}  // namespace

/// A pass over the strips of a weight. Its first side is the new values, and its second the
/// reference. What is in the page cache and read in order needs no batch, since a worker
/// reads it straight to where it is needed.
class StripJob : public Job {
 public:
  StripJob(Work& work, bool reads_reference)
      : work_(work),
        reads_reference_(reads_reference),
        is_scattered_(has_scattered_values(work.weight)) {}

  Pass pass = Pass::only;

  u64 units() const final { return tiling().strips() * step(); }

  u64 cut(size_t /*side*/, u64 begin, u64 count) const final {
    const u64 first = begin / step();
    const u64 left = tiling().strips_per_matrix() - first % tiling().strips_per_matrix();
    return (first + std::clamp<u64>(count / step(), 1, left)) * step();
  }

  bool is_scattered(size_t side, u64 /*at*/) const final { return side == 0 && is_scattered_; }

  void add_extents(size_t side, Interval range, std::vector<Extent>& extents) const final {
    const size_t known = extents.size();
    side == 0 ? add_values(strips_of(range), extents) : add_reference(strips_of(range), extents);
    for (Extent& extent : std::span(extents).subspan(known)) extent.pass = pass;
    if (side == 0 && is_scattered_) return;
    const auto has_no_need = [](const Extent& extent) { return is_cached(extent.file); };
    extents.erase(
        std::remove_if(extents.begin() + static_cast<ptrdiff_t>(known), extents.end(), has_no_need),
        extents.end());
  }

 protected:
  /// A piece while its strips are worked on.
  struct OpenPiece {
    PieceBytes bytes;
    bool is_loaded = false;
    u64 done = 0;  ///< Of its strips.
    Tally tally{};
    u64 zero_scales = 0;
  };

  const Tiling& tiling() const { return work_.tiling; }
  Interval strips_of(Interval range) const { return {range.begin / step(), range.end / step()}; }

  /// Calls `process(visit, bytes)`, which returns a tally, on each strip of the task. Whichever
  /// worker ends the last strip of a piece then calls `finish(piece, open)`.
  void for_each_strip(const Task& task, Worker& worker, const auto& process,
                      const auto& finish) const {
    Encoder& encoder = worker.encoder;
    const Interval strips = strips_of(task.units);
    const u64 per_piece = tiling().strips_per_piece();
    for (u64 index = strips.begin; index < strips.end; ++index) {
      const Visit visit{
          work_.weight,           tiling(),        work_.settled,  tiling().strip(index),
          worker.readers.front(), task.batches[0], task.batches[1]};
      std::unique_lock lock(mutex_);
      OpenPiece& open = open_[index / per_piece];
      if (index % per_piece == 0) {
        lock.unlock();
        open.bytes = std::exchange(encoder.spare, {});
        open.bytes.old_codes = nullptr;
        if (reads_reference_) encoder.load(visit, open.bytes);
        lock.lock();
        open.is_loaded = true;
        loaded_.notify_all();
      }
      wait_until(loaded_, lock, [&] { return open.is_loaded; });
      lock.unlock();
      const Tally tally = process(visit, open.bytes);

      lock.lock();
      open.tally += tally;
      open.zero_scales += encoder.take_zero_scales();
      if (++open.done < per_piece) continue;
      const auto closed = open_.extract(index / per_piece);
      lock.unlock();
      finish(visit.strip.piece, closed.mapped());
      encoder.spare = std::move(closed.mapped().bytes);
    }
  }

  Work& work_;

 private:
  u64 step() const { return tiling().strip_units(); }

  /// Strips that are rows of one matrix are asked for together, so that a transposed source gives
  /// one extent for them all.
  void add_values(Interval strips, std::vector<Extent>& extents) const {
    Area area;
    for (u64 index = strips.begin; index < strips.end; ++index) {
      const Strip strip = tiling().strip(index);
      const Rect next = work_.weight.recipe().transposed ? strip.rect.transposed() : strip.rect;
      Rect& rect = area.rect;
      if (strip.piece.matrix == area.matrix && next.column == rect.column &&
          next.columns == rect.columns && next.row == rect.row + rect.rows) {
        rect.rows += next.rows;
      } else {
        add_value_extents(work_.weight, std::exchange(area, {strip.piece.matrix, next}), extents);
      }
    }
    add_value_extents(work_.weight, area, extents);
  }

  /// The first strip of a piece reads all of its codes and scales.
  void add_reference(Interval strips, std::vector<Extent>& extents) const {
    const Encoding& weight = work_.weight;
    const auto add = [&](const StoredTensor& tensor, Interval bytes) {
      extents.push_back(extent_of(tensor_bytes(tensor, bytes)));
    };
    for (const Parameter* whole :
         {weight.global_scale(), tiling().groups_span_pieces() ? weight.scales() : nullptr}) {
      if (whole && whole->tensor->bytes <= small_scales_bytes)
        add(*whole->tensor, {0, whole->tensor->bytes});
    }

    const u64 begin = ceil_div(strips.begin, tiling().strips_per_piece());
    const u64 end = ceil_div(strips.end, tiling().strips_per_piece());
    if (!reads_reference_ || begin == end) return;
    const Piece first = tiling().piece(begin);
    const Piece last = tiling().piece(end - 1);
    add(weight.recipe().codes(), {first.codes.begin, last.codes.end});
    if (last.scales.end > first.scales.begin)
      add(*weight.scales()->tensor, {first.scales.begin, last.scales.end});
  }

  const bool reads_reference_;
  const bool is_scattered_;
  mutable std::mutex mutex_;
  mutable std::condition_variable loaded_;
  mutable std::map<u64, OpenPiece> open_;
};

/// Siblings may lie in several lists, which run side by side and cannot wait for each other. So
/// each list has its own survey of them, but only one that comes before all others have ended does
/// any work.
class SurveyJob final : public StripJob {
 public:
  explicit SurveyJob(Work& work)
      : StripJob(work, work.surveys_groups() && work.weight.mode != ScaleMode::fresh) {}

  void perform(const Task& task, Worker& worker) const override {
    work_.begin(task.batches[1]);
    const auto survey = [&](const Visit& visit, PieceBytes& bytes) {
      if (!work_.is_surveyed) worker.encoder.survey(visit, bytes, work_.survey);
      return Tally{};
    };
    for_each_strip(task, worker, survey,
                   [&](const Piece&, OpenPiece& open) { zero_scales_ += open.zero_scales; });
    if (surveyed_.fetch_add(task.units.size()) + task.units.size() == units())
      work_.note_surveyed(zero_scales_);
    work_.end(task.units.size());
  }

 private:
  mutable std::atomic<u64> surveyed_ = 0;
  mutable std::atomic<u64> zero_scales_ = 0;
};

class EncodeJob final : public StripJob {
 public:
  explicit EncodeJob(Work& work) : StripJob(work, true) {}

  std::optional<ViewRange> codes;
  std::optional<ViewRange> scales;

  void perform(const Task& task, Worker& worker) const override {
    work_.begin(task.batches[1]);
    work_.settle();
    const auto encode = [&](const Visit& visit, PieceBytes& bytes) {
      return worker.encoder.encode(visit, bytes);
    };
    for_each_strip(task, worker, encode,
                   [&](const Piece& piece, OpenPiece& open) { give(piece, open, worker); });
    work_.end(task.units.size());
  }

 private:
  void give(const Piece& piece, OpenPiece& open, const Worker& worker) const {
    if (scales) {
      Chunk chunk =
          chunk_of(*scales, piece.scales.begin, {open.bytes.scales.data(), piece.scales.size()});
      if (!codes) chunk.anomalies.zero_scales = open.zero_scales;
      worker.consume(chunk);
    }
    if (!codes) return;
    Chunk chunk =
        chunk_of(*codes, piece.codes.begin, {open.bytes.codes.data(), piece.codes.size()});
    // What is as the reference has it may be NaN or infinity, and the user must hear of that.
    if (work_.weight.has_reference)
      chunk.anomalies = find_stored_anomalies(chunk.view, chunk.bytes);
    chunk.anomalies.zero_scales = open.zero_scales;
    if (piece.codes.begin == 0) open.tally.groups_refitted += work_.settled.refitted;
    if (work_.weight.recipe().quantized()) chunk.tally = &open.tally;
    worker.consume(chunk);
  }
};

/// Gives scales that a survey has settled: the global ones, or those of groups that span pieces.
class SettledJob final : public Job {
 public:
  SettledJob(Work& work, const ViewRange& output, bool is_global)
      : work_(work), output_(output), is_global_(is_global) {}

  u64 units() const override { return 1; }
  u64 cut(size_t /*side*/, u64 /*begin*/, u64 /*count*/) const override { return 1; }
  bool is_scattered(size_t /*side*/, u64 /*at*/) const override { return false; }
  void add_extents(size_t /*side*/, Interval /*range*/,
                   std::vector<Extent>& /*extents*/) const override {}

  void perform(const Task& /*task*/, Worker& worker) const override {
    work_.settle();
    const Settled& settled = work_.settled;
    const std::vector<u8> bytes =
        is_global_ ? store_global_scales(work_.weight, settled.new_globals) : settled.new_scales;
    Chunk chunk = chunk_of(output_, 0, bytes);
    for (const Work* sibling : *work_.siblings)
      chunk.anomalies.zero_scales += sibling->surveyed_zero_scales;
    worker.consume(chunk);
    work_.end(1);
  }

 private:
  Work& work_;
  ViewRange output_;
  bool is_global_;
};

namespace {

/// Notes which passes read the same bytes, so that those can be read once.
void add_pass(Work& work, std::unique_ptr<StripJob> job, JobList& list) {
  if (work.last_pass) {
    work.last_pass->pass = Pass::first;
    job->pass = Pass::last;
  }
  work.last_pass = job.get();
  if (work.first_list != &list) {
    work.first_list = &list;
    work.first_item = list.size();
  }
  if (list.size() - work.first_item <= most_followers && work.first_item < list.size())
    list[work.first_item]->followers = list.size() - work.first_item;
  work.unfinished_units += job->units();
  list.push_back(std::move(job));
}

}  // namespace

JobMaker::JobMaker(const Budget& budget, bool in_order) : budget_(budget), in_order_(in_order) {}

JobMaker::~JobMaker() = default;

void JobMaker::add(const ViewRange& output, JobList& list) {
  const Encoding& weight = *output.view.encoding;
  Work& work = work_on(weight);
  const Work* before = std::exchange(latest_, &work);
  if (before && before->first_list == &list && work.first_list != &list &&
      share_rows(before->weight, weight)) {
    work.first_list = &list;
    work.first_item = before->first_item;
  }
  add_surveys(work, list);

  const StoredTensor* part = &output.view.tensor->first_codes();
  const bool is_codes = part == &weight.recipe().codes();
  const bool is_global = !is_codes && part != weight.scales()->tensor;
  if (is_global || (!is_codes && work.tiling.groups_span_pieces())) {
    ++work.unfinished_units;
    list.push_back(std::make_unique<SettledJob>(work, output, is_global));
    return;
  }

  if (std::exchange(work.open_list, &list) != &list || in_order_) {
    auto job = std::make_unique<EncodeJob>(work);
    work.open_job = job.get();
    add_pass(work, std::move(job), list);
  }
  (is_codes ? work.open_job->codes : work.open_job->scales) = output;
}

Work& JobMaker::work_on(const Encoding& weight) {
  std::unique_ptr<Work>& work = works_[&weight];
  if (!work)
    work = std::make_unique<Work>(
        weight, Tiling(weight, budget_.read.encoder_bytes, budget_.read.chunk_rows));
  return *work;
}

void JobMaker::add_surveys(Work& work, JobList& list) {
  if (!work.moves_global_scale() && !work.surveys_groups()) return;
  // With one lane the lists take turns, and any earlier survey will do. But files that are written
  // in order share their blocks, so one must never wait for a job of another.
  const bool shares = budget_.fetch.lanes == 1 && !in_order_;
  if (work.surveying_list == &list || (work.siblings && shares)) return;
  const auto group = std::make_shared<std::vector<Work*>>();
  for (const Encoding* sibling : work.weight.siblings) group->push_back(&work_on(*sibling));
  if (group->empty()) group->push_back(&work);

  const size_t first_item = work.first_list == &list ? work.first_item : list.size();
  for (Work* member : *group) {
    member->siblings = group;
    member->surveying_list = &list;
    member->first_list = &list;
    member->first_item = first_item;
    add_pass(*member, std::make_unique<SurveyJob>(*member), list);
  }
}

}  // namespace unquant::encode
