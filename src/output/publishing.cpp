#include "output/publishing.h"

#include <random>

namespace unquant {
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

}  // namespace unquant
