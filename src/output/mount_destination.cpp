#include <algorithm>
#include <chrono>
#include <thread>

#include "base/threads.h"
#include "output/destination.h"
#include "output/guards.h"
#include "output/mount_folder.h"

namespace unquant {
namespace {

using std::chrono::milliseconds;

// A live run goes from its announcement to its first file in a few requests. Two that see each
// other hesitate for different times, so that only one is evicted.
constexpr milliseconds short_hesitation{250};
constexpr milliseconds long_hesitation{1000};

// A shard of 5 GB uploads in about a minute, and other machines see nothing of it until then.
constexpr milliseconds first_patience{120'000};
constexpr milliseconds between_looks{200};

class MountDestination final : public Destination {
 public:
  explicit MountDestination(DeliveryJob& job)
      : job_(job), plan_(job.plan), work_(job.work), folder_(plan_, work_, state_, memory_) {}

  Outlook look() override {
    std::optional<MountState> seen = observe_mount(plan_, work_);
    if (!seen) fail_restless(plan_);
    state_ = std::move(*seen);
    if (!std::exchange(has_looked_, true)) {
      memory_.known_turns = state_.turns;
      memory_.first_unclaimed = state_.unclaimed;
    }
    memory_.verdict = job_.verdict;
    if (memory_.may_have_deleted_new_file) job_.share = share_of(plan_, {});
    now_ = assess(plan_, job_.share, job_.options, state_, memory_);
    step_ = decide(now_.situation);
    if (step_ == MountStep::refuse && memory_.may_have_deleted_new_file &&
        !std::exchange(has_compared_remains_, true) && holds_only_this_plan()) {
      memory_.repairs = true;
      return look();
    }

    Outlook outlook{next_of(step_), state_.existing, state_.unclaimed, now_.finished,
                    state_.others};
    outlook.begins_work = step_ >= MountStep::probe;
    outlook.replaces = step_ >= MountStep::clear;
    // Once the old files have gone, finishing is better than stopping.
    outlook.may_stop =
        step_ != MountStep::finish && step_ != MountStep::seal && step_ != MountStep::move_in;
    outlook.is_waiting = step_ == MountStep::wait;
    return outlook;
  }

  Outcome perform() override {
    if (step_ > MountStep::probe && !now_.obstacles.empty()) {
      prepare_to_replace();
      if (job_.findings.failed())
        return Outcome::stop;  // Under --strict, that warning ends the run.
    }
    switch (step_) {
      case MountStep::give_way: give_way();
      case MountStep::seal:
        sync_files();
        folder_.seal();
        // What another run placed, perhaps long ago, is not trusted until DEST is compared.
        return placed_files_ ? Outcome::published : Outcome::look_again;
      case MountStep::wait: wait(); break;
      case MountStep::probe: folder_.probe(); break;
      case MountStep::stage:
        work_.create();
        job_.filler.write(now_.next, folder_);
        break;
      case MountStep::announce:
        job_.check_inputs();
        folder_.announce();
        break;
      case MountStep::hesitate: hesitate(); break;
      case MountStep::evict:
        for (const WorkName& rival : state_.rivals) discard(rival);
        memory_.hesitated = false;
        break;
      case MountStep::clear: folder_.clear(now_.obstacles); break;
      case MountStep::write:
      case MountStep::move_in: place(); break;
      default: return Outcome::stop;  // The rest is left to other jobs.
    }
    return Outcome::look_again;
  }

  bool was_overtaken(const Error& error) override {
    return step_ >= MountStep::probe &&
           (folder_.was_overtaken() || error.finding().code == Code::not_found);
  }

  void end_step() override { folder_.release_claims(); }
  bool has_placed_files() const override { return placed_files_; }
  bool is_rival(const WorkName& other) const override {
    return std::ranges::count(state_.rivals, other) > 0;
  }
  void discard(const WorkName& other) override { folder_.discard(other); }
  void remove_stale_files() override { folder_.remove_stale_data(); }

  bool close_work_folder() override {
    // A job that has only compared its share leaves the work folder to the others.
    if (job_.options.share && memory_.placing == Placing::unknown) return false;
    folder_.seal();
    return true;
  }

  u64 leave(bool published, bool /*failed*/) override {
    try {
      if (!job_.options.dry_run) folder_.leave();
      if (!published) look();
    } catch (const Error&) {
      // The outcome is settled, and this fault would only hide its cause.
    }
    return published ? 0 : unfinished(share_of(plan_, {}), now_.finished).size();
  }

 private:
  /// This stays out of the switch. Clang 16 destroys the temporaries of a call with a checked
  /// format string at the end of the enclosing block, even if that case was not taken.
  [[noreturn]] void give_way() const {
    fail(Code::dest_in_the_way, {plan_.folder.string()},
         "a conversion with other options or sources has taken it over");
  }

  /// Whether every file that is in the way has the bytes that this run would give it.
  bool holds_only_this_plan() const {
    std::vector<size_t> files;
    for (const auto& [name, info] : state_.unclaimed) {
      const auto planned = std::ranges::find(plan_.files, name, &PlannedFile::name);
      if (planned == plan_.files.end() || !info || info->size != planned->size) return false;
      files.push_back(static_cast<size_t>(planned - plan_.files.begin()));
    }
    std::ranges::sort(files);
    return job_.filler.matches_destination(files).value_or(false);
  }

  void prepare_to_replace() {
    folder_.require_deleting(plan_.folder / now_.obstacles.front().name);
    if (memory_.repairs) return;
    if (memory_.placing != Placing::in_place || std::exchange(warned_of_replacing_, true)) return;
    job_.findings.add(make_finding(Code::dest_in_the_way, {plan_.folder.string()},
                                   "this mount cannot rename files, so --overwrite deletes the old "
                                   "checkpoint before the new one is written"),
                      Severity::warning);
  }

  void hesitate() {
    const bool first = std::ranges::all_of(
        state_.rivals, [&](const WorkName& rival) { return work_.name().text() < rival.text(); });
    std::this_thread::sleep_for(first ? short_hesitation : long_hesitation);
    memory_.hesitated = true;
  }

  /// Waits until anything changes. If nothing does, the other run is taken for dead.
  void wait() {
    const auto end = std::chrono::steady_clock::now() + patience_;
    while (std::chrono::steady_clock::now() < end) {
      std::this_thread::sleep_for(between_looks);
      check_interrupt();
      if (observe_mount(plan_, work_) != state_) return;
    }
    memory_.known_turns = state_.turns;
    patience_ *= 2;  // So that two slow runs cannot take a file from each other for ever.
  }

  void place() {
    const bool renaming = memory_.placing == Placing::by_renaming;
    const bool only_shards = now_.situation.work < Situation::Work::share_done;
    if (!renaming && !only_shards) job_.check_inputs();
    folder_.prepare_to_place(now_.next);
    placed_files_ = true;
    if (only_shards) return job_.filler.write(now_.next, folder_);

    bool synced = false;
    for (const size_t& file : now_.next) {
      // After a power cut, an index or a config must not be there without the shards.
      if (plan_.files[file].role >= FileRole::index && !std::exchange(synced, true)) sync_files();
      if (renaming) {
        folder_.move_in(file);
      } else {
        job_.filler.write({&file, 1}, folder_);
      }
    }
  }

  void sync_files() const {
    for (const auto& [position, file] : now_.finished) {
      if (work_.sync() && !file.synced) sync_path(plan_.folder / plan_.files[position].name);
    }
    work_.sync_folders();
  }

  DeliveryJob& job_;
  const Plan& plan_;
  WorkFolder& work_;
  MountState state_;
  MountMemory memory_;
  MountAssessment now_;
  MountFolder folder_;
  milliseconds patience_ = first_patience;
  MountStep step_ = MountStep::finish;
  bool has_looked_ = false;
  bool has_compared_remains_ = false;
  bool warned_of_replacing_ = false;
  bool placed_files_ = false;
};

}  // namespace

std::unique_ptr<Destination> mount_destination(DeliveryJob& job) {
  return std::make_unique<MountDestination>(job);
}

}  // namespace unquant
