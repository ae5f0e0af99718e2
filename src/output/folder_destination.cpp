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

class Publisher {
 public:
  Publisher(const Plan& plan, const WorkFolder& work) : plan_(plan), work_(work) {}

  /// Returns the new attempt, unless another run has moved the work folder first.
  std::optional<std::string> announce(const FinishedFiles& finished) const;

  /// Makes an attempt that cannot go on a work folder again.
  void withdraw(const WorkName& ours) const;

  void evict_rivals(const WorkName& ours, std::span<const WorkName> others, bool overwrite) const;
  void clear(const WorkName& ours, std::span<const ExistingFile> existing) const;
  void commit(const WorkName& ours) const;
  void move_in(const Publication& publication) const;

  /// Removes any work folder. It is renamed first, so that no run sees half of it.
  void discard(const WorkName& folder) const;

 private:
  const Plan& plan_;
  const WorkFolder& work_;
};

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

}  // namespace

std::optional<std::string> Publisher::announce(const FinishedFiles& finished) const {
  // The attempt is named after the checks that its files needed relaxed, so that only runs which
  // would write the same bytes take it for theirs. The same goes for its side files.
  Tags relaxed{work_.side_tag()};
  for (const auto& [position, file] : finished) {
    relaxed.insert(file.relaxed.begin(), file.relaxed.end());
    if (work_.sync() && !file.synced) sync_path(work_.path() / file.name);
  }
  if (work_.sync()) sync_path(work_.path());
  WorkName name = at_stage(work_.name(), Stage::clearing);
  name.attempt = unique_text() + tags_text(relaxed);
  if (!try_rename(work_.path(), work_.path_of(name))) return std::nullopt;
  return name.attempt;
}

void Publisher::withdraw(const WorkName& ours) const {
  if (!try_rename(work_.path_of(ours), work_.path())) discard(ours);
}

void Publisher::evict_rivals(const WorkName& ours, std::span<const WorkName> others,
                             bool overwrite) const {
  for (const WorkName& rival : others) {
    if (!rival.is_publication()) continue;
    Path prey = work_.path_of(rival);
    // Without --overwrite we must give way if the rival gets a file into DEST. Evicting it just
    // after that would leave both runs refusing. So we first compete for the file that it moves
    // first: either it is never moved, or our next look sees it in DEST and we leave the rival be.
    if (!overwrite && rival.stage == Stage::publishing) {
      for (const std::string& name : list_folder(work_.path_of(rival))) {
        if (name == "0" || name.starts_with("0+")) prey = work_.path_of(rival) / name;
      }
      if (prey == work_.path_of(rival) && !find_existing(plan_).empty()) return;
    }
    try {
      try_rename(prey, work_.path_of(ours) / ("evicted-" + unique_text()));
    } catch (const Error&) {
      // If two runs evict each other at the same instant, the loser's folder is by then inside its
      // prey, and the kernel refuses to close that loop.
      if (name_exists(work_.path_of(ours))) throw;
      return;
    }
  }
}

void Publisher::clear(const WorkName& ours, std::span<const ExistingFile> existing) const {
  for (size_t i = 0; i < existing.size(); ++i) {
    const Path old = work_.path_of(ours) / fmt::format("old-{}", i);
    if (!try_rename(plan_.folder / existing[i].name, old)) return;
  }
}

void Publisher::commit(const WorkName& ours) const {
  work_.sync_folders();
  try_rename(work_.path_of(ours), work_.path_of(at_stage(ours, Stage::publishing)));
}

void Publisher::move_in(const Publication& publication) const {
  std::vector<Path> created;
  bool data_synced = false;
  for (const auto& [position, finished] : publication.waiting) {
    const PlannedFile& file = plan_.files[position];
    // After a power cut, an index or a config must not be there without the shards.
    if (file.role >= FileRole::index && !std::exchange(data_synced, true)) work_.sync_folders();
    const Path target = plan_.folder / file.name;
    make_folders(folder_of(target), created);
    if (!try_rename(work_.path_of(publication.folder) / finished.name, target)) return;
  }
}

void Publisher::discard(const WorkName& folder) const {
  WorkName doomed = at_stage(folder, Stage::discarded);
  if (folder.stage != Stage::discarded) {
    doomed.attempt = unique_text();
    if (!try_rename(work_.path_of(folder), work_.path_of(doomed))) return;
  }
  remove_quietly(work_.path_of(doomed));
}

namespace {

class FolderDestination final : public Destination {
 public:
  explicit FolderDestination(DeliveryJob& job) : job_(job), publisher_(job.plan, job.work) {}

  Outlook look() override {
    std::optional<DestinationState> seen = observe(job_.plan, job_.work);
    if (!seen) fail_restless(job_.plan);
    state_ = std::move(*seen);
    situation_ =
        assess(job_.plan, job_.share, job_.options.overwrite, state_, {job_.verdict, moved_files_});
    step_ = decide(situation_);

    Outlook now{next_of(step_), state_.existing, state_.existing, state_.finished, state_.others};
    std::erase_if(now.others,
                  [&](const WorkName& other) { return other.file != job_.work.name().file; });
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
      case Step::write_rest: write(files_from(job_.plan, 0)); break;
      case Step::announce:
        job_.check_inputs();
        announced_ = publisher_.announce(state_.finished);
        break;
      case Step::withdraw: publisher_.withdraw(attempt()); break;
      case Step::evict_rivals:
        publisher_.evict_rivals(attempt(), state_.others, job_.options.overwrite);
        break;
      case Step::clear: publisher_.clear(attempt(), state_.existing); break;
      case Step::commit: publisher_.commit(attempt()); break;
      case Step::move_in:
        moved_files_ = true;
        publisher_.move_in(*state_.publication);
        break;
      case Step::discard: end_attempt(); break;
      default:
        job_.work.remove_if_unused();
        return Outcome::stop;  // The rest is left to other jobs.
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
  void discard(const WorkName& other) override { publisher_.discard(other); }
  void remove_stale_files() override { job_.work.remove_stale_scratch(); }

  bool close_work_folder() override {
    for (const WorkName& other : state_.others) {
      if (other.stage == WorkName::Stage::discarded) discard(other);
    }
    // A job has compared only its share, and the other jobs may be replacing theirs.
    const bool stays = job_.options.share && !moved_files_;
    stays ? job_.work.remove_if_unused() : discard(job_.work.name());
    return !stays;
  }

  u64 leave(bool published, bool failed) override {
    if (failed) job_.work.remove_if_unused();
    if (published || state_.publication) return 0;
    return unfinished(share_of(job_.plan, {}), job_.work.finished()).size();
  }

 private:
  const WorkName& attempt() const { return state_.publication->folder; }

  void write(const std::vector<size_t>& files) {
    job_.work.create();
    job_.filler.write(unfinished(files, state_.finished), job_.work);
  }

  void end_attempt() {
    if (situation_.publishing == Situation::Publishing::moved) {
      job_.work.sync_folders();
      moved_files_ = true;
      // An attempt left by another run, perhaps long ago, is not trusted until DEST is compared.
      if (attempt().attempt == announced_) job_.verdict = {state_.existing, true};
    }
    discard(attempt());
  }

  DeliveryJob& job_;
  Publisher publisher_;
  DestinationState state_;
  Situation situation_;
  Step step_ = Step::finish;
  bool moved_files_ = false;
  std::optional<std::string> announced_;
};

}  // namespace

std::unique_ptr<Destination> folder_destination(DeliveryJob& job) {
  return std::make_unique<FolderDestination>(job);
}

}  // namespace unquant
