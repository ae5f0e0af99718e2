#include "destination/delivery.h"

#include <numeric>

#include "core/interrupt.h"
#include "destination/decision.h"
#include "destination/fill.h"
#include "destination/guards.h"
#include "destination/publishing.h"
#include "plan/fingerprint.h"

namespace unquant {
namespace {

// An undisturbed run takes eight steps, and each further one follows a step by some other run.
constexpr int most_steps = 200;

WorkFolder work_folder_for(const Plan& plan, const Checkpoint& source,
                           const ConvertOptions& options, const Policy& policy) {
  return {plan, fingerprint(plan, source), relaxed_checks(options, policy), options.sync};
}

[[noreturn]] void fail_restless(const Plan& plan) {
  fail(Code::io_error, {plan.folder.string()},
       "its files keep changing or vanishing; is another program working in it?");
}

class Delivery {
 public:
  Delivery(const Plan& plan, const Checkpoint& source, const ConvertOptions& options,
           Findings& findings, Progress& progress, DeliveryReport& report)
      : plan_(plan),
        source_(source),
        options_(options),
        findings_(findings),
        report_(report),
        work_(work_folder_for(plan, source, options, findings.policy())),
        publisher_(plan, work_),
        filler_(plan, options, findings, progress),
        share_(share_of(plan, options.share.value_or(Share{}))) {}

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
      case Step::compare: compare(); break;
      case Step::write_shards: write(unfinished(share_)); break;
      case Step::leave_to_others: work_.remove_if_unused(); return false;
      case Step::write_rest: write(unfinished(files_from(0))); break;
      case Step::announce:
        source_.check_unchanged();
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
    check_space();
    return false;
  }

  const WorkName& attempt() const { return state_.publication->folder; }

  std::vector<size_t> files_from(size_t first) const {
    std::vector<size_t> files(plan_.files.size() - first);
    std::iota(files.begin(), files.end(), first);
    return files;
  }

  std::vector<size_t> unfinished(std::vector<size_t> files) const {
    std::erase_if(files, [&](size_t file) { return state_.finished.contains(file); });
    return files;
  }

  void compare() {
    // With --overwrite, a job whose own share is right must still write it if another is not: the
    // new checkpoint is published whole.
    std::vector<size_t> files = options_.overwrite ? share_of(plan_, {}) : share_;
    for (const size_t file : files_from(plan_.shard_count())) files.push_back(file);
    if (const std::optional<bool> same = filler_.matches_destination(files))
      memory_.verdict = {state_.existing, *same};
  }

  /// Once, before the first byte is written.
  void take_stock() {
    if (std::exchange(took_stock_, true)) return;
    warn_of_other_work();
    work_.remove_stale_scratch();
    report_.shards_reused = share_.size() - unfinished(share_).size();
    for (const auto& [file, finished] : state_.finished) {
      if (finished.relaxed.empty()) continue;
      // A strict run uses such a shard only if that very finding is allowed.
      findings_.add(
          make_finding(Code::relaxed_shard, {(plan_.folder / plan_.files[file].name).string()},
                       "an earlier run finished this shard, and met overflow, a zero scale or "
                       "values that are not finite in it"),
          findings_.policy().strict ? Severity::note : Severity::warning);
    }
    check_space();
  }

  /// `including_attempts` is for a run that will not publish, and so will not evict them.
  void warn_of_other_work(bool including_attempts = false) {
    for (const WorkName& other : state_.others) {
      if (other.file != work_.name().file) continue;
      const bool now = options_.overwrite && !options_.dry_run &&
                       (including_attempts || !other.is_publication());
      if (other.stage != WorkName::Stage::discarded) {
        findings_.add(Code::other_work, {work_.path_of(other).string()},
                      "unfinished work of other options or sources is not used, and {}",
                      now ? "has been removed" : "will be removed after publishing");
      }
      if (now) publisher_.discard(other);
    }
  }

  void check_space() {
    for (const auto& files : {share_, files_from(plan_.shard_count())}) {
      for (const size_t file : unfinished(files))
        report_.bytes_needed += state_.publication ? 0 : plan_.files[file].size;
    }
    report_.bytes_free = free_space(plan_.folder);
    if (!report_.bytes_free || report_.bytes_needed <= *report_.bytes_free) return;

    Finding finding =
        make_finding(Code::low_space, {plan_.folder.string()},
                     "{} are needed, but only {} are free; make room, or pass --allow low-space",
                     human_bytes(report_.bytes_needed), human_bytes(*report_.bytes_free));
    if (!findings_.policy().allows(Code::low_space)) throw Error(std::move(finding));
    findings_.add(std::move(finding));
  }

  void write(const std::vector<size_t>& files) {
    try {
      work_.create();
      filler_.write(files, work_);
    } catch (const Error& error) {
      // Another run has moved or removed the work folder. The next look will show why.
      if (error.finding().code != Code::not_found) throw;
    }
  }

  void end_attempt(const Situation& situation) {
    if (situation.publishing == Situation::Publishing::moved) {
      publisher_.sync_folders();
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
    report_.bytes_written = filler_.bytes_written();
    report_.engine = filler_.engine_report();
    if (report_.published || state_.publication) {
      report_.shards_missing = 0;
      return;
    }
    state_.finished = work_.finished();
    report_.shards_missing = unfinished(share_of(plan_, {})).size();
  }

  const Plan& plan_;
  const Checkpoint& source_;
  const ConvertOptions& options_;
  Findings& findings_;
  DeliveryReport& report_;
  WorkFolder work_;
  Publisher publisher_;
  Filler filler_;
  const std::vector<size_t> share_;

  DestinationState state_;
  RunMemory memory_;
  std::optional<std::string> announced_;
  bool took_stock_ = false;
};

}  // namespace

void check_destination(const Plan& plan, const Checkpoint& source, const ConvertOptions& options,
                       const Policy& policy) {
  const auto state = observe(plan, work_folder_for(plan, source, options, policy));
  if (!state) fail_restless(plan);
  refuse_irreplaceable(plan, state->existing, source);
  if (decide(assess(plan, {}, options.overwrite, *state, {})) == Step::refuse)
    refuse_existing(plan, state->existing);
}

void deliver(const Plan& plan, const Checkpoint& source, const ConvertOptions& options,
             Findings& findings, Progress& progress, DeliveryReport& report) {
  Delivery(plan, source, options, findings, progress, report).run();
}

}  // namespace unquant
