#include "output/delivery.h"

#include "base/text.h"
#include "base/threads.h"
#include "output/delivery_base.h"
#include "output/fingerprint.h"
#include "output/guards.h"
#include "output/mount_delivery.h"
#include "output/publishing.h"
#include "storage/medium.h"

namespace unquant {
namespace {

// An undisturbed run takes eight steps, and each further one follows a step by some other run.
constexpr int most_steps = 200;

WorkFolder work_folder_for(const Plan& plan, const Checkpoint& source,
                           const ConvertOptions& options, const Policy& policy) {
  return {plan, fingerprint(plan, source), relaxed_checks(options, policy), options.sync};
}

/// To a file system on which a folder can be renamed.
class Delivery : DeliveryBase {
 public:
  explicit Delivery(const DeliveryJob& job) : DeliveryBase(job), publisher_(plan_, work_) {}

  void run() {
    try {
      take_steps();
    } catch (...) {
      work_.remove_if_unused();
      record_outcome();
      throw;
    }
    record_outcome();
  }

 private:
  void take_steps() {
    for (int steps = 0; steps < most_steps; ++steps) {
      std::optional<DestinationState> seen = observe(plan_, work_);
      if (!seen) break;
      state_ = std::move(*seen);
      const Situation situation = assess(plan_, share_, options_.overwrite, state_, memory_);
      const Step step = decide(situation);
      if (steps == 0 || step == Step::announce || step == Step::clear)
        refuse_irreplaceable(plan_, state_.existing, source_);
      // Once publishing has begun, finishing is quicker than stopping.
      if (!state_.publication && step != Step::finish) check_interrupt();
      if (!(options_.dry_run ? preview(step, situation) : perform(step, situation))) return;
    }
    fail_restless(plan_);
  }

  /// Returns whether there is more to do.
  bool perform(Step step, const Situation& situation) {
    if (step >= Step::write_shards && step <= Step::announce) {
      take_stock();
      if (findings_.failed()) {  // A warning, under --strict.
        work_.remove_if_unused();
        return false;
      }
    }
    switch (step) {
      case Step::finish: finish(); return false;
      case Step::refuse: refuse_existing(plan_, state_.existing);
      case Step::compare: memory_.verdict = compare(state_.existing); break;
      case Step::write_shards: write(unfinished(share_, state_.finished)); break;
      case Step::leave_to_others: work_.remove_if_unused(); return false;
      case Step::write_rest: write(unfinished(files_from(plan_, 0), state_.finished)); break;
      case Step::announce:
        check_before_publishing();
        announced_ = publisher_.announce(state_.finished);
        break;
      case Step::withdraw: publisher_.withdraw(attempt()); break;
      case Step::evict_rivals:
        publisher_.evict_rivals(attempt(), state_.others, options_.overwrite);
        break;
      case Step::clear: publisher_.clear(attempt(), state_.existing); break;
      case Step::commit: publisher_.commit(attempt()); break;
      case Step::move_in:
        memory_.moved_files = true;
        publisher_.move_in(*state_.publication);
        break;
      case Step::discard: end_attempt(situation); break;
    }
    return true;
  }

  bool preview(Step step, const Situation& situation) {
    if (step == Step::finish || step == Step::refuse || step == Step::compare)
      return perform(step, situation);
    if (step == Step::withdraw && !state_.existing.empty() && !options_.overwrite)
      refuse_existing(plan_, state_.existing);
    warn_of_other_work();
    check_space(state_.finished, state_.publication.has_value());
    return false;
  }

  const WorkName& attempt() const { return state_.publication->folder; }

  /// Once, before the first byte is written.
  void take_stock() {
    if (std::exchange(took_stock_, true)) return;
    warn_of_other_work();
    work_.remove_stale_scratch();
    report_reused(state_.finished);
    check_space(state_.finished, state_.publication.has_value());
  }

  /// `including_attempts` is for a run that will not publish, and so will not evict them.
  void warn_of_other_work(bool including_attempts = false) {
    for (const WorkName& other : state_.others) {
      if (other.file != work_.name().file) continue;
      const bool now = options_.overwrite && !options_.dry_run &&
                       (including_attempts || !other.is_publication());
      warn_of(other, now);
      if (now) publisher_.discard(other);
    }
  }

  void write(const std::vector<size_t>& files) {
    try {
      work_.create();
      filler_.write(files, work_);
    } catch (const Error& error) {
      // Another run has moved or removed the work folder. The next look will show why.
      if (error.finding().code != Code::not_found || !is_about_destination(error)) throw;
    }
  }

  void end_attempt(const Situation& situation) {
    if (situation.publishing == Situation::Publishing::moved) {
      work_.sync_folders();
      memory_.moved_files = true;
      // An attempt left by another run, perhaps long ago, is not trusted until DEST is compared.
      if (attempt().attempt == announced_) memory_.verdict = {state_.existing, true};
    }
    publisher_.discard(attempt());
  }

  void finish() {
    report_.published = true;
    report_.already_done = !memory_.moved_files && filler_.bytes_written() == 0;
    if (options_.dry_run) return;
    for (const WorkName& other : state_.others) {
      if (other.stage == WorkName::Stage::discarded) publisher_.discard(other);
    }
    // A job has compared only its share, and the other jobs may be replacing theirs.
    if (options_.share && !memory_.moved_files) return work_.remove_if_unused();
    publisher_.discard(work_.name());
    if (report_.already_done) return warn_of_other_work(true);
    // An attempt that is here now was announced after ours, and may be replacing it.
    for (const WorkName& other : state_.others) {
      if (other.stage == WorkName::Stage::filling) publisher_.discard(other);
    }
  }

  void record_outcome() {
    report_writing();
    const bool complete = report_.published || state_.publication;
    report_.shards_missing =
        complete ? 0 : unfinished(share_of(plan_, {}), work_.finished()).size();
  }

  Publisher publisher_;
  DestinationState state_;
  RunMemory memory_;
  std::optional<std::string> announced_;
  bool took_stock_ = false;
};

}  // namespace

void check_destination(const Plan& plan, const Checkpoint& source, const ConvertOptions& options,
                       const Policy& policy) {
  const WorkFolder work = work_folder_for(plan, source, options, policy);
  if (medium_of(plan.folder) == Medium::mount)
    return check_mounted_destination(plan, source, work, options.overwrite);
  const auto state = observe(plan, work);
  if (!state) fail_restless(plan);
  refuse_irreplaceable(plan, state->existing, source);
  if (decide(assess(plan, {}, options.overwrite, *state, {})) == Step::refuse)
    refuse_existing(plan, state->existing);
}

void DeliveryReport::describe(const Plan& plan) {
  planned = true;
  summary = plan.summary;
  files.clear();
  for (const PlannedFile& file : plan.files) {
    files.push_back(
        {file.name.string(), file.size, file.tensors.size(), file.role == FileRole::shard});
  }
  shards_missing = shards_total = plan.shard_count();
}

void deliver(const Plan& plan, const Checkpoint& source, const ConvertOptions& options,
             Findings& findings, Progress& progress, DeliveryReport& report) {
  report.describe(plan);
  WorkFolder work = work_folder_for(plan, source, options, findings.policy());
  const DeliveryJob job{plan, source, options, work, findings, progress, report};
  if (medium_of(plan.folder) == Medium::mount) {
    deliver_to_mount(job);
  } else {
    Delivery(job).run();
  }
  if (options.dry_run || findings.failed()) report.unchecked.clear();
  if (report.unchecked.empty()) return;
  findings.add(Code::unchecked_hash, {},
               "{} could not be held to the Hub's hashes, since this run read only a part, or no "
               "hash is known: {}",
               count_of(report.unchecked.size(), "file"), first_few(report.unchecked));
}

}  // namespace unquant
