#include "destination/mount_state.h"

#include <algorithm>

namespace unquant {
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

}  // namespace unquant
