#include "convert/publish.h"

#include "convert/destination.h"

namespace unquant {
namespace {

using Stage = WorkFolder::Stage;

void sync_folders(const Plan& plan, const WorkFolder& work) {
  if (!work.sync()) return;
  std::set<Path> folders{plan.folder};
  for (const PlannedFile& file : plan.files) {
    for (Path folder = file.name.parent_path(); !folder.empty(); folder = folder.parent_path())
      folders.insert(plan.folder / folder);
  }
  for (const Path& folder : folders) sync_path(folder);
}

/// Old files move into the work folder rather than being removed: a run that is late then finds
/// no folder to move them to, so it cannot take away what another has just published.
void clear_the_way(const Plan& plan, const WorkFolder& work, bool overwrite) {
  const Path folder = work.path(Stage::clearing);
  if (work.finished(Stage::clearing).size() != plan.files.size()) {
    // A look at the folder and its renaming are two steps, so it can be another, unfinished one.
    if (!try_rename(folder, work.path())) remove_quietly(folder);
    return;
  }
  const std::vector<Obstacle> obstacles = find_obstacles(plan);
  if (!obstacles.empty() && !overwrite && is_folder(folder)) refuse_obstacles(plan, obstacles);
  for (size_t i = 0; i < obstacles.size() && !plan.single_file;
       ++i) {  // One file is replaced in one step.
    if (obstacles[i].file && !obstacles[i].file->is_file()) refuse_obstacles(plan, {obstacles[i]});
    try_rename(plan.folder / obstacles[i].name, folder / fmt::format("old-{}", i));
  }
  sync_folders(plan, work);
  if (!try_rename(folder, work.path(Stage::publishing)) && is_folder(work.path(Stage::publishing)))
    remove_quietly(folder);
}

bool move_in(const Plan& plan, const WorkFolder& work, bool overwrite) {
  const Path folder = work.path(Stage::publishing);
  const auto waiting = work.finished(Stage::publishing);
  const auto in_place = [&](const PlannedFile& file) {
    const auto found = find_file(plan.folder / file.name);
    return found && found->size == file.size;
  };
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (!waiting.contains(i) && !in_place(plan.files[i])) return false;
  }

  std::vector<Path> created;
  bool entry_points = false;
  for (const auto& [position, finished] : waiting) {
    const PlannedFile& file = plan.files[position];
    if (file.role >= PlannedFile::Role::index && !std::exchange(entry_points, true))
      sync_folders(plan, work);
    const Path target = plan.folder / file.name;
    // Someone may have put a file here since a crash.
    const auto found = find_file(target);
    if (!overwrite && found && found->size != file.size)
      refuse_obstacles(plan, {{file.name, found}});
    make_folders(folder_of(target), created);
    if (!try_rename(folder / finished.name, target) && !in_place(file)) return false;
  }
  sync_folders(plan, work);
  return true;
}

}  // namespace

bool is_publishing(const WorkFolder& work) {
  return is_folder(work.path(Stage::clearing)) || is_folder(work.path(Stage::publishing));
}

bool begin_publishing(const WorkFolder& work) {
  if (work.sync()) sync_path(work.path());
  return !is_publishing(work) && try_rename(work.path(), work.path(Stage::clearing));
}

bool finish_publishing(const Plan& plan, const WorkFolder& work, bool overwrite) {
  if (is_folder(work.path(Stage::clearing))) clear_the_way(plan, work, overwrite);
  if (!is_folder(work.path(Stage::publishing))) return false;
  const bool whole = move_in(plan, work, overwrite);
  remove_quietly(work.path(Stage::publishing));
  return whole;
}

}  // namespace unquant
