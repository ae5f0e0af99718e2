#include <algorithm>

#include "output/destination.h"
#include "output/guards.h"
#include "output/publishing.h"

namespace unquant {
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
