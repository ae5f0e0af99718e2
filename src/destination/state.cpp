#include "destination/state.h"

#include <algorithm>

#include "checkpoint/file_names.h"

namespace unquant {
namespace {

// Another run changes DEST only while it publishes, which takes a few renames for each file.
constexpr int most_looks = 1000;

int removal_order(const ExistingFile& file) {
  const std::string name = file.name.filename().string();
  if (is_pipeline_file(name)) return 0;
  if (is_config_file(name)) return 1;
  const auto parts = parse_weights_name(name);
  return parts ? (parts->is_index ? 2 : 3) : 4;
}

bool competes(const WorkName& ours, const WorkName& other) {
  return ours.file == other.file || (other.is_publication() && may_collide(ours, other));
}

DestinationState look(const Plan& plan, const WorkFolder& work) {
  DestinationState state;
  for (const std::string& entry : list_folder(plan.folder)) {
    const auto name = parse_work_name(entry);
    if (name && competes(work.name(), *name)) state.others.push_back(*name);
  }

  // If two runs of this plan have each begun an attempt, all pick the same one to go on with.
  const auto is_ours = [&](const WorkName& name) {
    return name.is_publication() && name.file == work.name().file &&
           name.fingerprint == work.name().fingerprint && work.accepts(tags_in(name.attempt));
  };
  const auto ours = std::ranges::max_element(
      state.others, {}, [&](const WorkName& name) { return std::pair(is_ours(name), name.stage); });
  if (ours != state.others.end() && is_ours(*ours)) {
    state.publication = {*ours, work.finished_in(*ours, tags_in(ours->attempt))};
    state.others.erase(ours);
  }
  state.finished = work.finished();
  state.existing = find_existing(plan);
  return state;
}

}  // namespace

bool is_entry_point(const ExistingFile& file) { return removal_order(file) <= 2; }

bool may_collide(const WorkName& a, const WorkName& b) {
  if (a.file == b.file) return true;
  if (!a.file.empty() && !b.file.empty()) return false;
  const auto name = parse_weights_name(a.file + b.file);
  return name && is_standard_stem(name->stem);
}

std::vector<ExistingFile> find_existing(const Plan& plan) {
  std::set<Path> names;
  for (const PlannedFile& file : plan.files) {
    if (name_exists(plan.folder / file.name)) names.insert(file.name);
  }
  std::set<Path> folders;
  for (const Stem& stem : plan.stems) folders.insert(stem.folder);
  for (const auto& [folder, groups] : plan.superseded) {
    if (!groups.empty()) folders.insert(folder);
    if (groups.contains(SideGroup::chat_template)) folders.insert(folder / templates_folder);
  }
  for (const Path& folder : folders) {
    for (const std::string& name : list_folder(plan.folder / folder)) {
      if (plan.supersedes(folder / name)) names.insert(folder / name);
    }
  }
  std::vector<ExistingFile> files;
  files.reserve(names.size());
  for (const Path& name : names) files.push_back({name, find_file(plan.folder / name)});
  std::ranges::stable_sort(files, {}, removal_order);
  return files;
}

std::optional<DestinationState> observe(const Plan& plan, const WorkFolder& work) {
  // One look takes many system calls. Two that agree show what was there between them. Finished
  // files are left out of the comparison, since other jobs add to them all the time.
  DestinationState state = look(plan, work);
  for (int looks = 1; looks < most_looks; ++looks) {
    DestinationState again = look(plan, work);
    if (again.existing == state.existing && again.publication == state.publication &&
        again.others == state.others) {
      std::erase(state.others, work.name());
      return state;
    }
    state = std::move(again);
  }
  return std::nullopt;
}

}  // namespace unquant
