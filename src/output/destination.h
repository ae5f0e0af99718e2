// The two ways of changing DEST, as the loop in delivery.cpp sees them.
#pragma once

#include "output/decision.h"
#include "output/fill.h"

namespace unquant {

/// What every kind of destination works with.
struct DeliveryJob {
  const Plan& plan;
  const DeliveryOptions& options;
  std::vector<size_t> share;  ///< The shards that this run writes, by position in the plan.
  WorkFolder& work;
  Filler& filler;
  Findings& findings;
  std::optional<Verdict> verdict{};

  /// Throws if an input has changed. Call it before publishing.
  void check_inputs() const {
    for (const Checkpoint* input : plan.inputs) input->check_unchanged();
  }
};

/// DEST as it was at one moment, and what a run does about that.
struct Outlook {
  enum class Next : u8 {
    finish,   ///< DEST holds the checkpoint.
    refuse,   ///< DEST is in the way.
    compare,  ///< Compare DEST with what the plan would write.
    perform,  ///< A step that only the destination knows.
  };

  Next next = Next::perform;
  std::vector<ExistingFile> existing;  ///< All that the plan would replace,
  std::vector<ExistingFile> foreign;   ///< and those of them that are not its own unfinished work.
  FinishedFiles finished;              ///< The files that need not be written again.
  std::vector<WorkName> others;        ///< The work folders of other plans for the same DEST.

  bool all_written = false;  ///< No more room is needed.
  bool begins_work = false;  ///< The step writes, or leads straight to that.
  bool replaces = false;     ///< The step removes or replaces what is at DEST.
  bool may_stop = true;      ///< A signal may end the run before the step.
  bool will_refuse = false;  ///< The step only undoes this run's work, and a refusal follows.
  bool is_waiting = false;   ///< The step waits for another run.
};

/// `step` is a `Step` or a `MountStep`.
template <class AnyStep>
Outlook::Next next_of(AnyStep step) {
  if (step == AnyStep::finish) return Outlook::Next::finish;
  if (step == AnyStep::refuse) return Outlook::Next::refuse;
  return step == AnyStep::compare ? Outlook::Next::compare : Outlook::Next::perform;
}

class Destination {
 public:
  enum class Outcome : u8 { look_again, stop, published };

  virtual ~Destination() = default;

  /// Throws if DEST will not stay still for long enough.
  virtual Outlook look() = 0;

  /// Takes the step that the last look decided on.
  virtual Outcome perform() = 0;

  /// After an error in that step: whether another run may be its cause, as the next look will show.
  virtual bool was_overtaken(const Error& error) = 0;

  /// After that step, however it has ended.
  virtual void end_step() {}

  /// Whether this run has taken part in giving files their final names.
  virtual bool has_placed_files() const = 0;

  /// Whether that work folder's run has set about changing DEST.
  virtual bool is_rival(const WorkName& other) const = 0;
  virtual void discard(const WorkName& other) = 0;

  /// Removes what dead runs of this plan have left half written.
  virtual void remove_stale_files() = 0;

  /// Once DEST holds the checkpoint. Returns false if the work folder stays for other `--part`
  /// jobs.
  virtual bool close_work_folder() = 0;

  /// Last of all. Returns how many shards the checkpoint still lacks.
  virtual u64 leave(bool published, bool failed) = 0;
};

/// On a file system where a folder can be renamed. folder_destination.cpp explains its steps.
std::unique_ptr<Destination> folder_destination(DeliveryJob& job);

/// On an object store's mount. mount_decision.h explains its steps.
std::unique_ptr<Destination> mount_destination(DeliveryJob& job);

}  // namespace unquant
