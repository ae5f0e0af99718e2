#include "output/delivery.h"

#include <algorithm>

#include "base/text.h"
#include "base/threads.h"
#include "output/destination.h"
#include "output/guards.h"
#include "output/mount_decision.h"

namespace unquant {
namespace {

// An undisturbed run takes about eight steps. Each further one follows a step of some other run.
constexpr size_t most_steps_alone = 200;
constexpr size_t most_steps_for_a_file = 4;

/// A file that DEST has already stays, unless it is ours, cut short by a crash on a mount.
void leave_out_optional_file(Plan& plan) {
  std::erase_if(plan.files, [&](const PlannedFile& file) {
    const Path path = plan.folder / file.name;
    if (file.name != plan.optional_file || !name_exists(path)) return false;
    const auto present = find_file(path);
    return !present || !present->is_file() || medium_of(path) != Medium::mount ||
           present->size >= file.text.size() ||
           !file.text.starts_with(open_input(path, present)->read_text(0, present->size));
  });
}

class Delivery {
 public:
  Delivery(const Plan& plan, const DeliveryOptions& options, Findings& findings, Progress& progress,
           DeliveryReport& report)
      : plan_(plan),
        options_(options),
        findings_(findings),
        report_(report),
        work_(plan, fingerprint(plan), relaxed_checks(options, findings.policy()), options.sync),
        filler_(plan, options, findings, progress),
        job_{plan,  options, share_of(plan, options.share.value_or(Share{})),
             work_, filler_, findings},
        destination_(medium_of(plan.folder) == Medium::mount ? mount_destination(job_)
                                                             : folder_destination(job_)) {}

  void check() {
    now_ = destination_->look();
    refuse_irreplaceable(plan_, now_.existing);
    if (now_.next == Outlook::Next::refuse) refuse_existing(plan_, now_.foreign);
  }

  void run() {
    describe_plan();
    try {
      take_steps();
    } catch (...) {
      record_outcome(true);
      throw;
    }
    record_outcome(false);
  }

 private:
  void take_steps() {
    const size_t most = most_steps_alone + most_steps_for_a_file * plan_.files.size();
    for (size_t steps = 0; steps < most; steps += now_.is_waiting ? 0 : 1) {
      now_ = destination_->look();
      if (steps == 0 || now_.replaces) refuse_irreplaceable(plan_, now_.existing);
      if (now_.may_stop) check_interrupt();
      switch (now_.next) {
        case Outlook::Next::finish: return finish();
        case Outlook::Next::refuse: refuse_existing(plan_, now_.foreign);
        case Outlook::Next::compare: compare(); continue;
        case Outlook::Next::perform: break;
      }
      if (options_.dry_run) return preview();

      const Destination::Outcome outcome = perform();
      if (outcome == Destination::Outcome::look_again) continue;
      report_.published = outcome == Destination::Outcome::published;
      if (report_.published) remove_other_work();
      return;
    }
    fail_restless(plan_);
  }

  Destination::Outcome perform() {
    auto outcome = Destination::Outcome::look_again;
    try {
      if (now_.begins_work) take_stock();
      // Under --strict, a warning that was given just now ends the run.
      outcome = now_.begins_work && findings_.failed() ? Destination::Outcome::stop
                                                       : destination_->perform();
    } catch (const Error& error) {
      destination_->end_step();
      if (!is_about_destination(error) || !destination_->was_overtaken(error)) throw;
    }
    destination_->end_step();
    return outcome;
  }

  void preview() {
    if (now_.will_refuse) refuse_existing(plan_, now_.foreign);
    warn_of_other_work(false);
    check_space();
  }

  void compare() {
    // With --overwrite, a job whose own share is right must still write it if another is not: the
    // new checkpoint is published whole.
    std::vector<size_t> files = options_.overwrite ? share_of(plan_, {}) : job_.share;
    for (const size_t file : files_from(plan_, plan_.shard_count())) files.push_back(file);
    job_.verdict.reset();
    if (const auto same = filler_.matches_destination(files)) job_.verdict = {now_.foreign, *same};
  }

  void finish() {
    report_.published = true;
    report_.already_done = !destination_->has_placed_files() && filler_.bytes_written() == 0;
    if (options_.dry_run || !destination_->close_work_folder()) return;
    report_.already_done ? warn_of_other_work(true) : remove_other_work();
  }

  /// Runs once, before the first byte is written.
  void take_stock() {
    if (std::exchange(took_stock_, true)) return;
    warn_of_other_work(false);
    destination_->remove_stale_files();

    report_.shards_reused = job_.share.size() - unfinished(job_.share, now_.finished).size();
    for (const auto& [position, file] : now_.finished) {
      if (file.relaxed.empty()) continue;
      // A strict run uses such a shard only if that very finding is allowed.
      findings_.add(
          make_finding(Code::relaxed_shard, {(plan_.folder / plan_.files[position].name).string()},
                       "an earlier run finished this shard, and met overflow, a zero scale or "
                       "values that are not finite in it"),
          findings_.policy().strict ? Severity::note : Severity::warning);
    }
    check_space();
  }

  /// `including_rivals` is for a run that will not publish, and so will not evict them.
  void warn_of_other_work(bool including_rivals) {
    for (const WorkName& other : now_.others) {
      const bool removes = options_.overwrite && !options_.dry_run &&
                           (including_rivals || !destination_->is_rival(other));
      const Path path = work_.path_of(other);
      // Work that is over only waits to be removed.
      if (other.stage != WorkName::Stage::discarded && !last_round(list_folder(path)).ended) {
        findings_.add(Code::other_work, {path.string()},
                      "unfinished work of other options or sources is not used, and {}",
                      removes ? "has been removed" : "will be removed after publishing");
      }
      if (removes) destination_->discard(other);
    }
  }

  /// A rival that is here now was announced after this run, and may be replacing its files.
  void remove_other_work() {
    for (const WorkName& other : now_.others) {
      if (!destination_->is_rival(other)) destination_->discard(other);
    }
  }

  /// Throws unless there is room for what this run has yet to write.
  void check_space() {
    for (const auto& files : {job_.share, files_from(plan_, plan_.shard_count())}) {
      for (const size_t file : unfinished(files, now_.finished))
        report_.bytes_needed += now_.all_written ? 0 : plan_.files[file].size;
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

  /// Whether the error concerns a path in or above DEST, and not a source, which can vanish too.
  bool is_about_destination(const Error& error) const {
    const Path place = error.finding().location.file;
    // Unlike the plan's folder, this has no final slash. The folders above it are made with it.
    const Path folder = work_.path().parent_path();
    return !place.empty() && (lies_in(place, folder) || lies_in(folder, place));
  }

  void describe_plan() {
    report_.planned = true;
    report_.summary = plan_.summary;
    for (const PlannedFile& file : plan_.files)
      report_.files.push_back({file.name.string(), file.size, file.tensors.size() - file.paddings,
                               file.role == FileRole::shard});
    report_.shards_missing = report_.shards_total = plan_.shard_count();
  }

  void record_outcome(bool threw) {
    report_.bytes_written = filler_.bytes_written();
    report_.engine = filler_.engine_report();
    report_.tallies = filler_.tallies();
    report_.unchecked = unchecked_sources(plan_, job_.share);
    report_.shards_missing = destination_->leave(report_.published, threw || findings_.failed());
  }

  const Plan& plan_;
  const DeliveryOptions& options_;
  Findings& findings_;
  DeliveryReport& report_;
  WorkFolder work_;
  Filler filler_;
  DeliveryJob job_;
  std::unique_ptr<Destination> destination_;
  Outlook now_;
  bool took_stock_ = false;
};

}  // namespace

void deliver(Plan& plan, const DeliveryOptions& options, Findings& findings, Progress& progress,
             DeliveryReport& report) {
  leave_out_optional_file(plan);
  Delivery delivery(plan, options, findings, progress, report);
  if (findings.failed()) return delivery.check();
  delivery.run();

  if (options.dry_run || findings.failed()) report.unchecked.clear();
  if (report.unchecked.empty()) return;
  findings.add(Code::unchecked_hash, {},
               "{} could not be held to the Hub's hashes, since this run read only a part, or no "
               "hash is known: {}",
               count_of(report.unchecked.size(), "file"), first_few(report.unchecked));
}

}  // namespace unquant
