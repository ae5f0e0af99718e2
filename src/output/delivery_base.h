// What delivering to an ordinary file system and to a mount have in common.
#pragma once

#include "output/decision.h"
#include "output/delivery.h"
#include "output/fill.h"

namespace unquant {

struct DeliveryJob {
  const Plan& plan;
  const Checkpoint& source;
  const ConvertOptions& options;
  WorkFolder& work;
  Findings& findings;
  Progress& progress;
  DeliveryReport& report;
};

class DeliveryBase {
 protected:
  explicit DeliveryBase(const DeliveryJob& job);

  /// Compares DEST, which holds `existing`, with the plan. Nothing if it changed meanwhile.
  std::optional<Verdict> compare(const std::vector<ExistingFile>& existing);

  /// Counts the shards that earlier runs finished, and warns of those that needed a check relaxed.
  void report_reused(const FinishedFiles& finished);

  /// Names the work of another plan, unless it is over and only waits to be removed.
  void warn_of(const WorkName& other, bool removed_now);

  /// Throws unless there is room for what this run has yet to write.
  void check_space(const FinishedFiles& finished, bool all_written = false);

  /// Throws if an input has changed.
  void check_before_publishing();

  /// As opposed to a source, which can go missing too.
  bool is_about_destination(const Error& error) const;

  void report_writing();

  const Plan& plan_;
  const Checkpoint& source_;
  const ConvertOptions& options_;
  WorkFolder& work_;
  Findings& findings_;
  DeliveryReport& report_;
  Filler filler_;
  const std::vector<size_t> share_;
};

}  // namespace unquant
