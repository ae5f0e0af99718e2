// One weight while it is being encoded: its surveys, and the scales that follow from them.
#pragma once

#include <algorithm>

#include "base/threads.h"
#include "engine/encode/encoder.h"
#include "engine/job.h"

namespace unquant::encode {

class StripJob;
class EncodeJob;

/// What the jobs of one weight share. Any thread may call its methods.
struct Work {
  Work(const Encoding& of, const Tiling& cuts) : weight(of), tiling(cuts) {}

  const Encoding& weight;
  const Tiling tiling;
  std::shared_ptr<std::vector<Work*>> siblings;  ///< Those that are surveyed with it, itself too.
  Settled settled;
  Survey survey;

  // For making the jobs.
  const JobList* first_list = nullptr;  ///< The latest list with a pass over it,
  size_t first_item = 0;  ///< and the first pass there that reads its bytes, or a sibling's.
  StripJob* last_pass = nullptr;
  const JobList* surveying_list = nullptr;  ///< The latest with a job that surveys it.
  const JobList* open_list = nullptr;       ///< The latest with one that encodes it,
  EncodeJob* open_job = nullptr;            ///< which could give both its codes and its scales.

  std::atomic<bool> is_surveyed = false;
  std::atomic<u64> surveyed_zero_scales = 0;
  std::atomic<u64> unfinished_units = 0;  ///< Of all its jobs.

  bool moves_global_scale() const { return !weight.siblings.empty(); }
  bool surveys_groups() const {
    return tiling.groups_span_pieces() && weight.mode != ScaleMode::keep;
  }

  /// Before each task. The memory for a weight's scales is taken only while it is worked on.
  void begin(const Batch* reference) {
    const std::lock_guard lock(mutex_);
    if (begun_) return;
    settled.read_old_scales(weight, tiling, reference);
    survey.global_peaks.resize(moves_global_scale() ? weight.global_scale()->matrices : 0);
    for (std::vector<u32>* each : {&survey.peaks, &survey.old_peaks, &survey.outsiders})
      each->resize(surveys_groups() ? weight.scales()->tensor->elements() : 0);
    begun_ = true;
  }

  void end(u64 units) {
    if (unfinished_units.fetch_sub(units) > units) return;
    for (auto* each : {&survey.peaks, &survey.old_peaks, &survey.outsiders})
      *each = std::vector<u32>();
    for (auto* each : {&settled.old_scales, &settled.new_scales, &settled.treatments})
      *each = std::vector<u8>();
  }

  /// The first survey to end has seen every strip. Later ones may have skipped some.
  void note_surveyed(u64 zero_scales) {
    const std::lock_guard lock(mutex_);
    if (is_surveyed) return;
    surveyed_zero_scales = zero_scales;
    is_surveyed = true;
    surveyed_.notify_all();
  }

  /// Waits for the surveys, and chooses the scales that depend on them.
  void settle() {
    if (!siblings || is_settled_) return;
    for (Work* sibling : *siblings) sibling->await_survey();
    const std::lock_guard lock(mutex_);
    if (is_settled_) return;
    if (moves_global_scale()) choose_global_scales();
    if (surveys_groups()) choose_spanning_scales();
    is_settled_ = true;
  }

 private:
  void await_survey() {
    std::unique_lock lock(mutex_);
    wait_until(surveyed_, lock, [&] { return is_surveyed.load(); });
  }

  void choose_global_scales() {
    std::vector<float> globals = settled.old_globals;
    for (size_t i = 0; i < globals.size(); ++i) {
      u32 peak = 0;
      for (Work* sibling : *siblings) {
        const std::lock_guard lock(sibling->survey.mutex);
        const std::vector<float>& theirs = sibling->settled.old_globals;
        if (theirs.size() == globals.size() && theirs[i] == globals[i])
          peak = std::max(peak, sibling->survey.global_peaks[i]);
      }
      if (peak == 0) continue;
      globals[i] = weight.mode == ScaleMode::fresh
                       ? fit_global_scale(weight, float_of(peak))
                       : widen_global_scale(weight, globals[i], float_of(peak));
    }
    settled.new_globals = std::move(globals);
  }

  void choose_spanning_scales() {
    const std::lock_guard lock(survey.mutex);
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
      settled.refitted += choose_scales(weight, surveys, old_scales, global, stored,
                                        std::span(settled.treatments).subspan(i * cells, cells));
    }
  }

  std::mutex mutex_;
  std::condition_variable surveyed_;
  bool begun_ = false;
  std::atomic<bool> is_settled_ = false;
};

}  // namespace unquant::encode
