#include "output/mount_delivery.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/threads.h"
#include "output/guards.h"
#include "output/mount_folder.h"

namespace unquant {
namespace {

using std::chrono::milliseconds;

// An undisturbed run takes seven steps. Another run of the plan can cause a few more for each file.
constexpr size_t most_steps_alone = 100;
constexpr size_t most_steps_for_a_file = 4;

// A live run goes from its announcement to its first file in a few requests. Two that see each
// other hesitate for different times, so that only one is evicted.
constexpr milliseconds short_hesitation{250};
constexpr milliseconds long_hesitation{1000};

// A shard of 5 GB uploads in about a minute, and other machines see nothing of it until then.
constexpr milliseconds first_patience{120'000};
constexpr milliseconds between_looks{200};

MountState observe_or_fail(const Plan& plan, const WorkFolder& work) {
  std::optional<MountState> state = observe_mount(plan, work);
  if (!state) fail_restless(plan);
  return std::move(*state);
}

class MountDelivery : DeliveryBase {
 public:
  explicit MountDelivery(const DeliveryJob& job)
      : DeliveryBase(job), folder_(plan_, work_, state_, memory_) {}

  void run() {
    try {
      take_steps();
    } catch (...) {
      wind_up();
      throw;
    }
    wind_up();
  }

 private:
  void look() {
    state_ = observe_or_fail(plan_, work_);
    now_ = assess(plan_, share_, options_, state_, memory_);
  }

  void take_steps() {
    state_ = observe_or_fail(plan_, work_);
    memory_.known_turns = state_.turns;
    now_ = assess(plan_, share_, options_, state_, memory_);
    const size_t most = most_steps_alone + most_steps_for_a_file * plan_.files.size();
    for (size_t steps = 0; steps < most; look()) {
      const MountStep step = decide(now_.situation);
      if (steps == 0 || step >= MountStep::clear)
        refuse_irreplaceable(plan_, state_.existing, source_);
      // Once the old files have gone, finishing is better than stopping.
      if (step != MountStep::finish && step != MountStep::seal && step != MountStep::move_in)
        check_interrupt();
      if (!(options_.dry_run ? preview(step) : attempt(step))) return;
      if (step != MountStep::wait) ++steps;
    }
    fail_restless(plan_);
  }

  bool preview(MountStep step) {
    if (step <= MountStep::compare) return perform(step);
    warn_of_other_work();
    check_space(now_.finished);
    return false;
  }

  /// Returns whether there is more to do.
  bool attempt(MountStep step) {
    bool more = true;
    try {
      more = perform(step);
    } catch (const Error& error) {
      folder_.release_claims();
      // If another run is the cause, the next look will show it.
      if (step < MountStep::probe || !is_about_destination(error)) throw;
      if (!folder_.was_overtaken() && error.finding().code != Code::not_found) throw;
    }
    folder_.release_claims();
    return more;
  }

  bool perform(MountStep step) {
    if (step >= MountStep::probe) {
      take_stock();
      if (step > MountStep::probe && !now_.obstacles.empty()) prepare_to_replace();
      if (findings_.failed()) return false;  // A warning, under --strict.
    }
    switch (step) {
      case MountStep::finish: finish(); return false;
      case MountStep::refuse: refuse_existing(plan_, state_.unclaimed);
      case MountStep::compare: memory_.verdict = compare(state_.unclaimed); break;
      case MountStep::give_way:
        fail(Code::dest_in_the_way, {plan_.folder.string()},
             "a conversion with other options or sources has taken it over");
      case MountStep::seal: return seal();
      case MountStep::leave_to_others: return false;
      case MountStep::wait: wait(); break;
      case MountStep::probe: folder_.probe(); break;
      case MountStep::stage:
        work_.create();
        filler_.write(now_.next, folder_);
        break;
      case MountStep::announce:
        check_before_publishing();
        folder_.announce();
        break;
      case MountStep::hesitate: hesitate(); break;
      case MountStep::evict:
        for (const WorkName& rival : state_.rivals) folder_.discard(rival);
        memory_.hesitated = false;
        break;
      case MountStep::clear: folder_.clear(now_.obstacles); break;
      case MountStep::write:
      case MountStep::move_in: place(); break;
    }
    return true;
  }

  /// Once, before the first byte is written.
  void take_stock() {
    if (std::exchange(took_stock_, true)) return;
    warn_of_other_work();
    folder_.remove_stale_data();
    report_reused(now_.finished);
    check_space(now_.finished);
  }

  bool is_rival(const WorkName& other) const {
    return std::ranges::find(state_.rivals, other) != state_.rivals.end();
  }

  /// `including_rivals` is for a run that will not publish, and so will not evict them.
  void warn_of_other_work(bool including_rivals = false) {
    for (const WorkName& other : state_.others) {
      const bool now =
          options_.overwrite && !options_.dry_run && (including_rivals || !is_rival(other));
      warn_of(other, now);
      if (now) folder_.discard(other);
    }
  }

  void prepare_to_replace() {
    folder_.require_deleting(plan_.folder / now_.obstacles.front().name);
    if (memory_.placing != Placing::in_place || std::exchange(warned_of_replacing_, true)) return;
    findings_.add(make_finding(Code::dest_in_the_way, {plan_.folder.string()},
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

  /// Until anything changes. If nothing does, the other run is taken for dead.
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
    if (!renaming && !only_shards) check_before_publishing();
    folder_.prepare_to_place(now_.next);
    placed_files_ = true;
    if (only_shards) return filler_.write(now_.next, folder_);

    bool synced = false;
    for (const size_t& file : now_.next) {
      // After a power cut, an index or a config must not be there without the shards.
      if (plan_.files[file].role >= FileRole::index && !std::exchange(synced, true)) sync_files();
      if (renaming) {
        folder_.move_in(file);
      } else {
        filler_.write({&file, 1}, folder_);
      }
    }
  }

  void sync_files() const {
    for (const auto& [position, file] : now_.finished) {
      if (work_.sync() && !file.synced) sync_path(plan_.folder / plan_.files[position].name);
    }
    work_.sync_folders();
  }

  bool seal() {
    sync_files();
    folder_.seal();
    // What another run placed, perhaps long ago, is not trusted until DEST is compared.
    if (!placed_files_) return true;
    report_.published = true;
    remove_other_work();
    return false;
  }

  void finish() {
    report_.published = true;
    report_.already_done = !placed_files_ && filler_.bytes_written() == 0;
    // A job that has only compared its share leaves the work folder to the others.
    if (options_.dry_run || (options_.share && memory_.placing == Placing::unknown)) return;
    folder_.seal();
    if (report_.already_done) return warn_of_other_work(true);
    remove_other_work();
  }

  /// A rival that is here now was announced after us, and may be replacing our files.
  void remove_other_work() {
    for (const WorkName& other : state_.others) {
      if (!is_rival(other)) folder_.discard(other);
    }
  }

  void wind_up() {
    report_writing();
    try {
      if (!options_.dry_run) folder_.leave();
      if (!report_.published) look();
    } catch (const Error&) {
      // The outcome is settled, and this fault would only hide its cause.
    }
    report_.shards_missing =
        report_.published ? 0 : unfinished(share_of(plan_, {}), now_.finished).size();
  }

  MountState state_;
  MountMemory memory_;
  MountAssessment now_;
  MountFolder folder_;
  milliseconds patience_ = first_patience;
  bool took_stock_ = false;
  bool warned_of_replacing_ = false;
  bool placed_files_ = false;
};

}  // namespace

void check_mounted_destination(const Plan& plan, const Checkpoint& source, const WorkFolder& work,
                               bool overwrite) {
  const MountState state = observe_or_fail(plan, work);
  refuse_irreplaceable(plan, state.existing, source);
  if (!overwrite && assess_existing(plan, state.unclaimed, {}) == Situation::Existing::different)
    refuse_existing(plan, state.unclaimed);
}

void deliver_to_mount(const DeliveryJob& job) { MountDelivery(job).run(); }

}  // namespace unquant
