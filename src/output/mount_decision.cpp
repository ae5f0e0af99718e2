#include "output/mount_decision.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace unquant {
namespace {

using Existing = Situation::Existing;
using Work = Situation::Work;

// In the order of `Marker::Kind`.
constexpr std::array<std::string_view, 9> marker_kinds{
    "probe", "renamed", "placing", "data", "staged", "claim", "closed", "finished", "abandoned"};

}  // namespace

std::string Marker::text() const {
  std::string name = fmt::format("r{}.", round);
  if (concerns_file()) name += fmt::format("{}.{}.", file, turn);
  if (!writer.empty()) name += writer + ".";
  return name.append(marker_kinds[static_cast<size_t>(kind)]).append(tags_text(tags));
}

std::optional<Marker> parse_marker(std::string_view name) {
  const auto round = round_of(name);
  const auto fields = split(name.substr(0, name.find('+')), '.');
  const auto* const kind = std::ranges::find(marker_kinds, fields.back());
  if (!round || kind == marker_kinds.end()) return std::nullopt;

  Marker marker{round->number, static_cast<Marker::Kind>(kind - marker_kinds.begin())};
  if (fields.size() >= 4) {
    marker.file = parse_count(fields[1]).value_or(0);
    marker.turn = parse_count(fields[2]).value_or(0);
  }
  if (fields.size() % 2 == 1) marker.writer = fields[fields.size() - 2];
  marker.tags = tags_in(name);
  if (marker.text() != name) return std::nullopt;
  return marker;
}

namespace {

// A look can take seconds here, and only a run that deletes old files or ends a round spoils it.
constexpr int most_mount_looks = 100;

struct CurrentRound {
  u64 number = 0;
  std::vector<Marker> markers{};
};

CurrentRound read_round(const Path& folder) {
  const auto names = list_folder(folder);
  const Round last = last_round(names);
  CurrentRound round{last.number + (last.ended ? 1 : 0)};
  for (const std::string& name : names) {
    auto marker = parse_marker(name);
    if (marker && marker->round == round.number) round.markers.push_back(std::move(*marker));
  }
  return round;
}

void find_other_work(const Plan& plan, const WorkFolder& work, MountState& state) {
  const auto changes_dest = [](const Marker& marker) {
    return marker.kind == Marker::Kind::placing || marker.kind == Marker::Kind::claim;
  };
  for (const std::string& entry : list_folder(plan.folder)) {
    const auto name = parse_work_name(entry);
    if (!name || *name == work.name() || !may_collide(work.name(), *name)) continue;
    if (name->file == work.name().file) state.others.push_back(*name);
    if (std::ranges::any_of(read_round(plan.folder / entry).markers, changes_dest))
      state.rivals.push_back(*name);
  }
}

void find_finished(const Plan& plan, const WorkFolder& work, std::span<const Marker> markers,
                   MountState& state) {
  state.under_way = state.claimed;
  for (const Marker& marker : markers) {
    if (!marker.concerns_file()) continue;
    const auto usable = work.usable(marker.text());

    const PlannedFile& file = plan.files[marker.file];
    const auto is_whole = [&](const Path& path) {
      const auto found = find_file(path);
      return found && found->is_file() && found->size == file.size;
    };
    const bool waits = state.has(marker.data());
    if (marker.kind == Marker::Kind::staged && usable && waits &&
        is_whole(work.path() / marker.data().text())) {
      state.staged.emplace(marker.file, *usable);
    }
    if (marker.kind == Marker::Kind::closed && !waits &&
        marker.turn + 1 == turns_of(state.turns, marker.file) &&
        state.has({marker.round,
                   Marker::Kind::claim,
                   marker.file,
                   marker.turn,
                   {},
                   work.side_tags(marker.file)})) {
      state.under_way.erase(marker.file);
      if (usable && is_whole(plan.folder / file.name)) state.placed.emplace(marker.file, *usable);
    }
  }
  // An index or a config has to be taken down again if a file before it is to be rewritten.
  bool gap = false;
  for (size_t file = 0; file < plan.files.size(); ++file) {
    if (gap && plan.files[file].role >= FileRole::index) state.placed.erase(file);
    gap |= !state.placed.contains(file);
  }
}

/// Other jobs work meanwhile, so the order matters. A claim is made before its file, and so is read
/// after it; a file is closed before its marker is made, and so is measured after that is read.
MountState look_at_mount(const Plan& plan, const WorkFolder& work) {
  MountState state;
  state.unclaimed = state.existing = find_existing(plan);
  CurrentRound round = read_round(work.path());
  state.round = round.number;
  // In a run with other side files, the same position may be that of another file.
  std::erase_if(round.markers, [&](const Marker& marker) {
    return marker.file >= plan.files.size() ||
           (marker.kind != Marker::Kind::data &&
            !std::ranges::includes(marker.tags, work.side_tags(marker.file)));
  });

  std::set<Path> claimed_names;
  for (const Marker& marker : round.markers) {
    state.markers.insert(marker.text());
    if (marker.kind != Marker::Kind::claim && marker.kind != Marker::Kind::closed) continue;
    state.turns[marker.file] = std::max(state.turns[marker.file], marker.turn + 1);
    if (marker.kind != Marker::Kind::claim) continue;
    state.claimed.insert(marker.file);
    claimed_names.insert(plan.files[marker.file].name);
  }
  std::erase_if(state.unclaimed,
                [&](const auto& file) { return claimed_names.contains(file.name); });
  find_finished(plan, work, round.markers, state);
  find_other_work(plan, work, state);
  return state;
}

}  // namespace

std::optional<MountState> observe_mount(const Plan& plan, const WorkFolder& work) {
  // If a round ends in the middle of a look, its files seem to be nobody's. Two looks that agree
  // rule that out. The plan's own files are left out, since other jobs add to them all the time.
  MountState state = look_at_mount(plan, work);
  for (int looks = 1; looks < most_mount_looks; ++looks) {
    MountState again = look_at_mount(plan, work);
    if (again.unclaimed == state.unclaimed && again.round == state.round) return again;
    state = std::move(again);
  }
  return std::nullopt;
}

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
  if (now.unclaimed == Existing::same_bytes) return MountStep::finish;
  // A run that was already replacing these files has compared them before.
  const bool replacing = now.overwrite && now.work != Work::empty && !now.replaced &&
                         now.announcement != Announcement::voided;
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
                       const DeliveryOptions& options, const MountState& state,
                       const MountMemory& memory) {
  FinishedFiles finished = state.placed;
  if (memory.placing != Placing::in_place)
    finished.insert(state.staged.begin(), state.staged.end());
  const Work work = assess_work(plan, share, finished);

  const bool part = options.share && !memory.may_have_deleted_new_file;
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
            (part && work == Work::shards_done && begun && !memory.began_side_files);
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
      .replaced = state.unclaimed != memory.first_unclaimed,
      .obstructed = !obstacles.empty(),
      .taken = taken,
      .rivals = !state.rivals.empty(),
      .hesitated = memory.hesitated,
      .overwrite = options.overwrite || memory.repairs,
      .part = part,
  };
  return {situation, std::move(finished), std::move(next), std::move(obstacles)};
}

}  // namespace unquant
