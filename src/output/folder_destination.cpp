#include <algorithm>
#include <random>

#include "output/decision.h"
#include "output/destination.h"
#include "output/guards.h"

namespace unquant {

// Moving a finished conversion into DEST, with no locks.
//
// Cluster file systems have no locks to rely on, and a lock would outlive a killed run. What they
// do have is an atomic rename, so publishing is built from renames alone:
//
//   announce       The work folder becomes NAME.ATTEMPT.clearing.
//   evict_rivals   Every other attempt's folder moves into ours.
//   clear          The old files move into ours, the config and the index first.
//   commit         Ours becomes NAME.ATTEMPT.publishing.
//   move_in        The new files move out of it, the index and the config last.
//   discard        It is renamed once more, and removed.
//
// Every one of these renames has the attempt's folder in its source or in its target. So once that
// folder has been renamed, whether by its next stage or by a rival that evicts it, a run that still
// acts on the old name changes nothing, however long it was paused. And since each attempt is
// announced before it looks for rivals, of any two at least one sees the other. Together these keep
// two checkpoints from mixing. A dead run's attempt is evicted like any other, so it blocks nobody.
//
// Any run of the same plan may take the next step of an attempt, which is how a rerun rolls forward
// after a crash. A step that finds its folder gone just returns; the caller then looks again.

namespace {

using Stage = WorkName::Stage;

std::string unique_text() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

WorkName at_stage(WorkName name, Stage stage) {
  name.stage = stage;
  return name;
}

class FolderDestination final : public Destination {
 public:
  explicit FolderDestination(DeliveryJob& job) : job_(job), plan_(job.plan), work_(job.work) {}

  Outlook look() override {
    std::optional<DestinationState> seen = observe(plan_, work_);
    if (!seen) fail_restless(plan_);
    state_ = std::move(*seen);
    situation_ =
        assess(plan_, job_.share, job_.options.overwrite, state_, {job_.verdict, moved_files_});
    step_ = decide(situation_);

    Outlook now{next_of(step_), state_.existing, state_.existing, state_.finished, state_.others};
    std::erase_if(now.others,
                  [&](const WorkName& other) { return other.file != work_.name().file; });
    now.all_written = state_.publication.has_value();
    now.begins_work = step_ >= Step::write_shards && step_ <= Step::announce;
    now.replaces = step_ == Step::announce || step_ == Step::clear;
    // Once publishing has begun, finishing is quicker than stopping.
    now.may_stop = !state_.publication && step_ != Step::finish;
    now.will_refuse =
        step_ == Step::withdraw && !state_.existing.empty() && !job_.options.overwrite;
    return now;
  }

  Outcome perform() override {
    switch (step_) {
      case Step::write_shards: write(job_.share); break;
      case Step::write_rest: write(files_from(plan_, 0)); break;
      case Step::announce: announce(); break;
      case Step::withdraw: withdraw(); break;
      case Step::evict_rivals: evict_rivals(); break;
      case Step::clear: clear(); break;
      case Step::commit: commit(); break;
      case Step::move_in: move_in(); break;
      case Step::discard: end_attempt(); break;
      default:  // The rest is left to other jobs.
        work_.remove_if_unused();
        return Outcome::stop;
    }
    return Outcome::look_again;
  }

  /// Another run may have moved or removed the work folder while this one wrote into it.
  bool was_overtaken(const Error& error) override {
    return error.finding().code == Code::not_found &&
           (step_ == Step::write_shards || step_ == Step::write_rest);
  }

  bool has_placed_files() const override { return moved_files_; }
  bool is_rival(const WorkName& other) const override { return other.is_publication(); }
  void remove_stale_files() override { work_.remove_stale_scratch(); }

  /// The folder is renamed first, so that no run sees half of it.
  void discard(const WorkName& folder) override {
    WorkName doomed = at_stage(folder, Stage::discarded);
    if (folder.stage != Stage::discarded) {
      doomed.attempt = unique_text();
      if (!try_rename(work_.path_of(folder), work_.path_of(doomed))) return;
    }
    remove_quietly(work_.path_of(doomed));
  }

  bool close_work_folder() override {
    for (const WorkName& other : state_.others) {
      if (other.stage == Stage::discarded) discard(other);
    }
    // A job has compared only its share, and the other jobs may be replacing theirs.
    const bool stays = job_.options.share && !moved_files_;
    stays ? work_.remove_if_unused() : discard(work_.name());
    return !stays;
  }

  u64 leave(bool published, bool failed) override {
    if (failed) work_.remove_if_unused();
    if (published || state_.publication) return 0;
    return unfinished(share_of(plan_, {}), work_.finished()).size();
  }

 private:
  const WorkName& attempt() const { return state_.publication->folder; }
  Path attempt_path() const { return work_.path_of(attempt()); }

  void write(const std::vector<size_t>& files) {
    work_.create();
    job_.filler.write(unfinished(files, state_.finished), work_);
  }

  void announce() {
    job_.check_inputs();
    // The attempt is named after the checks that its files needed relaxed, so that only runs which
    // would write the same bytes take it for theirs. The same goes for its side files.
    Tags relaxed{work_.side_tag()};
    for (const auto& [position, file] : state_.finished) {
      relaxed.insert(file.relaxed.begin(), file.relaxed.end());
      if (work_.sync() && !file.synced) sync_path(work_.path() / file.name);
    }
    if (work_.sync()) sync_path(work_.path());
    WorkName name = at_stage(work_.name(), Stage::clearing);
    name.attempt = unique_text() + tags_text(relaxed);
    announced_.reset();
    if (try_rename(work_.path(), work_.path_of(name))) announced_ = name.attempt;
  }

  /// Turns an attempt that cannot go on back into a work folder.
  void withdraw() {
    if (!try_rename(attempt_path(), work_.path())) discard(attempt());
  }

  void evict_rivals() const {
    for (const WorkName& rival : state_.others) {
      if (!rival.is_publication()) continue;
      Path evicted = work_.path_of(rival);
      // Without --overwrite we must give way if the rival gets a file into DEST. Evicting it just
      // after that would leave both runs refusing. So we first compete for the file that it moves
      // first: either it is never moved, or our next look sees it in DEST and we spare the rival.
      if (!job_.options.overwrite && rival.stage == Stage::publishing) {
        for (const std::string& name : list_folder(work_.path_of(rival))) {
          if (name == "0" || name.starts_with("0+")) evicted = work_.path_of(rival) / name;
        }
        if (evicted == work_.path_of(rival) && !find_existing(plan_).empty()) return;
      }
      try {
        try_rename(evicted, attempt_path() / ("evicted-" + unique_text()));
      } catch (const Error&) {
        // If two runs evict each other at the same instant, the loser's folder is by then inside
        // the one that it evicts, and the kernel refuses to close that loop.
        if (name_exists(attempt_path())) throw;
        return;
      }
    }
  }

  void clear() const {
    for (size_t i = 0; i < state_.existing.size(); ++i) {
      const Path old = attempt_path() / fmt::format("old-{}", i);
      if (!try_rename(plan_.folder / state_.existing[i].name, old)) return;
    }
  }

  void commit() const {
    work_.sync_folders();
    try_rename(attempt_path(), work_.path_of(at_stage(attempt(), Stage::publishing)));
  }

  void move_in() {
    moved_files_ = true;
    std::vector<Path> created;
    bool data_synced = false;
    for (const auto& [position, finished] : state_.publication->waiting) {
      const PlannedFile& file = plan_.files[position];
      // After a power cut, an index or a config must not be there without the shards.
      if (file.role >= FileRole::index && !std::exchange(data_synced, true)) work_.sync_folders();
      const Path target = plan_.folder / file.name;
      make_folders(folder_of(target), created);
      if (!try_rename(attempt_path() / finished.name, target)) return;
    }
  }

  void end_attempt() {
    if (situation_.publishing == Situation::Publishing::moved) {
      work_.sync_folders();
      moved_files_ = true;
      // An attempt left by another run, perhaps long ago, is not trusted until DEST is compared.
      if (attempt().attempt == announced_) job_.verdict = {state_.existing, true};
    }
    discard(attempt());
  }

  DeliveryJob& job_;
  const Plan& plan_;
  WorkFolder& work_;
  DestinationState state_;
  Situation situation_;
  Step step_ = Step::finish;
  bool moved_files_ = false;
  std::optional<std::string> announced_;  // The attempt that this run began.
};

}  // namespace

std::unique_ptr<Destination> folder_destination(DeliveryJob& job) {
  return std::make_unique<FolderDestination>(job);
}

}  // namespace unquant
