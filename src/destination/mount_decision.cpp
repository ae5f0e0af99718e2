#include "destination/mount_decision.h"

#include <algorithm>

namespace unquant {
namespace {

using Announcement = MountSituation::Announcement;

/// While shards are missing, a `--part` job leaves the old ones that are not its own to the other
/// jobs, which may be replacing them at this moment.
std::vector<ExistingFile> obstacles_to(const Plan& plan, std::span<const size_t> share,
                                       std::vector<ExistingFile> unclaimed) {
  if (share.size() == plan.shard_count()) return unclaimed;
  std::set<Path> own;
  for (const size_t shard : share) own.insert(plan.files[shard].name);
  std::erase_if(unclaimed, [&](const ExistingFile& file) {
    return !is_entry_point(file) && !own.contains(file.name);
  });
  return unclaimed;
}

}  // namespace

MountStep decide(const MountSituation& now) {
  using Existing = Situation::Existing;
  using Work = Situation::Work;

  if (now.unclaimed == Existing::same_bytes) return MountStep::finish;
  // A run that was already replacing these files has compared them before.
  const bool replacing =
      now.overwrite && now.work != Work::empty && now.announcement != Announcement::voided;
  if (now.unclaimed == Existing::same_sizes && !replacing) return MountStep::compare;
  if (now.unclaimed != Existing::none && !now.overwrite) return MountStep::refuse;
  if (now.unclaimed == Existing::none && now.all_placed) return MountStep::seal;
  // Evicting the rival in turn could go on for ever.
  if (now.announcement == Announcement::voided && now.rivals) return MountStep::give_way;
  if (now.work == Work::share_done) return MountStep::leave_to_others;
  if (now.taken) return now.part ? MountStep::leave_to_others : MountStep::wait;

  if (now.placing == Placing::unknown) return MountStep::probe;
  if (now.placing == Placing::by_renaming && now.work != Work::done) return MountStep::stage;
  if (now.announcement != Announcement::standing) return MountStep::announce;
  if (now.rivals) return now.hesitated ? MountStep::evict : MountStep::hesitate;
  if (now.obstructed) return MountStep::clear;
  return now.placing == Placing::by_renaming ? MountStep::move_in : MountStep::write;
}

MountAssessment assess(const Plan& plan, std::span<const size_t> share,
                       const ConvertOptions& options, const MountState& state,
                       const MountMemory& memory) {
  using Work = Situation::Work;

  FinishedFiles finished = state.placed;
  if (memory.placing != Placing::in_place)
    finished.insert(state.staged.begin(), state.staged.end());
  const Work work = assess_work(plan, share, finished);

  const auto is_taken = [&](size_t file) {
    return state.under_way.contains(file) &&
           turns_of(state.turns, file) > turns_of(memory.known_turns, file);
  };
  std::vector<size_t> next;
  std::vector<ExistingFile> obstacles = state.unclaimed;
  bool taken = false;
  if (work < Work::share_done) {
    next = unfinished({share.begin(), share.end()}, finished);
    std::erase_if(next, is_taken);
    taken = next.empty();
    obstacles = obstacles_to(plan, share, std::move(obstacles));
  } else if (work > Work::share_done) {
    // These files come in order, so one run does them all.
    next = unfinished(files_from(plan, 0), work == Work::done ? state.placed : finished);
    const bool begun = state.claimed.lower_bound(plan.shard_count()) != state.claimed.end();
    taken = std::ranges::any_of(next, is_taken) ||
            (options.share && work == Work::shards_done && begun && !memory.began_side_files);
  }

  Announcement announcement = Announcement::none;
  if (memory.announcement)
    announcement = state.has(*memory.announcement) ? Announcement::standing : Announcement::voided;
  const MountSituation situation{
      .unclaimed = assess_existing(plan, state.unclaimed, memory.verdict),
      .work = work,
      .placing = memory.placing,
      .announcement = announcement,
      .all_placed = state.placed.size() == plan.files.size(),
      .obstructed = !obstacles.empty(),
      .taken = taken,
      .rivals = !state.rivals.empty(),
      .hesitated = memory.hesitated,
      .overwrite = options.overwrite,
      .part = options.share.has_value(),
  };
  return {situation, std::move(finished), std::move(next), std::move(obstacles)};
}

}  // namespace unquant
