// The engine's unit of work. Decoding, comparing, surveying and encoding are all jobs, so they
// share one scheduler, one memory budget and one way of reading.
#pragma once

#include "engine/view.h"

namespace unquant {

class Job;
struct Worker;

/// A job reads from one or two *sides*, such as the two models of a comparison. Each side has
/// batches of its own, since one may need a whole matrix at once where the other needs a few rows.
inline constexpr size_t most_sides = 2;

/// A range of a job, for one worker.
struct Task {
  const Job* job = nullptr;
  Interval units;
  std::array<const Batch*, most_sides> batches{};
};

/// Work that is counted in units of about one value. It can be cut into tasks, and it says which
/// stored bytes any range of it needs. Nothing but `perform` reads them.
class Job {
 public:
  virtual ~Job() = default;

  virtual u64 units() const = 0;

  /// A place where a task may end, at most about `count` units after `begin` and within one matrix.
  virtual u64 cut(size_t side, u64 begin, u64 count) const = 0;

  /// The fewest units from `at` on that are worth a task.
  virtual u64 least_task(u64 /*at*/) const { return 0; }

  /// Whether a few units at `at` need bytes from all over a stored matrix, as when it is
  /// transposed.
  virtual bool is_scattered(size_t side, u64 at) const = 0;

  virtual void add_extents(size_t side, Interval range, std::vector<Extent>& extents) const = 0;

  /// The tasks of a list are begun in order, so one may wait for those before it.
  virtual void perform(const Task& /*task*/, Worker& /*worker*/) const {}

  /// A job that only reads a view gives this in place of `perform`. The worker reads the range
  /// itself, so that a GPU can begin on one task before it has finished the last.
  virtual std::optional<ViewRange> view_range(const Task& /*task*/) const { return std::nullopt; }

  /// How many of the jobs that follow should share its batch, because they read its bytes again.
  size_t followers = 0;
};

/// Jobs that are begun in order, such as those of one output file.
using JobList = std::vector<std::unique_ptr<Job>>;

/// A place in a list. The end of one job is always given as the start of the next.
struct Position {
  size_t item = 0;
  u64 unit = 0;
  auto operator<=>(const Position&) const = default;
};

inline Position position_in(const JobList& list, size_t item, u64 unit) {
  return unit < list[item]->units() ? Position{item, unit} : Position{item + 1, 0};
}

/// Gives the chunks of a view, up to the end of `range`.
class ViewJob final : public Job {
 public:
  ViewJob(const ViewRange& range, const ReadLimits& limits) : range_(range), limits_(limits) {}

  u64 units() const override { return range_.end - range_.begin; }
  u64 cut(size_t side, u64 begin, u64 count) const override;
  u64 least_task(u64 at) const override;
  bool is_scattered(size_t side, u64 at) const override;
  void add_extents(size_t side, Interval range, std::vector<Extent>& extents) const override;
  std::optional<ViewRange> view_range(const Task& task) const override;

 private:
  Band band_at(u64 unit) const { return range_.view.tensor->band_at(range_.begin + unit); }

  ViewRange range_;
  const ReadLimits& limits_;
};

bool is_scattered(const Band& band);

/// `in_order` says that the range is of whole rows, so that what lies between them is padding, or
/// rows that come next.
Extent extent_of(const ByteRange& range, bool in_order = true);

/// Adds the stored bytes that `units` of a view are made from.
void add_view_extents(const View& view, Interval units, std::vector<Extent>& extents);

}  // namespace unquant
