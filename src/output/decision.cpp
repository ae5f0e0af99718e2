#include "output/decision.h"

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

namespace {

using Existing = Situation::Existing;
using Work = Situation::Work;
using Publishing = Situation::Publishing;

/// The size of each existing file; nothing for what is no regular file.
using Sizes = std::map<Path, std::optional<u64>>;

Sizes sizes_of(std::span<const ExistingFile> files) {
  Sizes sizes;
  for (const auto& [name, info] : files)
    sizes.emplace(name, info && info->is_file() ? std::optional(info->size) : std::nullopt);
  return sizes;
}

bool is_in_place(const PlannedFile& file, const Sizes& sizes) {
  const auto found = sizes.find(file.name);
  return found != sizes.end() && found->second == file.size;
}

Publishing assess_publication(const Plan& plan, const Publication& publication,
                              const Sizes& sizes) {
  const FinishedFiles& waiting = publication.waiting;
  if (publication.folder.stage == WorkName::Stage::clearing)
    return waiting.size() == plan.files.size() ? Publishing::clearing : Publishing::incomplete;
  bool blocked = false;
  for (size_t i = 0; i < plan.files.size(); ++i) {
    if (waiting.contains(i)) {
      blocked |= sizes.contains(plan.files[i].name);
    } else if (!is_in_place(plan.files[i], sizes)) {
      return Publishing::broken;
    }
  }
  if (waiting.empty()) return Publishing::moved;
  return blocked ? Publishing::blocked : Publishing::moving;
}

Step decide_while_clearing(const Situation& now) {
  const bool occupied = now.existing != Existing::none;
  if (occupied && !now.overwrite) return Step::withdraw;
  if (now.rivals) return Step::evict_rivals;
  // A single file is replaced by the rename that brings the new one in.
  return occupied && !now.single_file ? Step::clear : Step::commit;
}

}  // namespace

Existing assess_existing(const Plan& plan, const std::vector<ExistingFile>& existing,
                         const std::optional<Verdict>& verdict) {
  if (existing.empty()) return Existing::none;
  if (verdict && verdict->files == existing)
    return verdict->same ? Existing::same_bytes : Existing::different;
  const Sizes sizes = sizes_of(existing);
  const bool alike =
      sizes.size() == plan.files.size() &&
      std::ranges::all_of(plan.files, [&](const auto& file) { return is_in_place(file, sizes); });
  return alike ? Existing::same_sizes : Existing::different;
}

Work assess_work(const Plan& plan, std::span<const size_t> share, const FinishedFiles& finished) {
  const auto is_finished = [&](size_t file) { return finished.contains(file); };
  if (!std::ranges::all_of(share, is_finished)) return finished.empty() ? Work::empty : Work::begun;
  if (finished.size() == plan.files.size()) return Work::done;
  for (size_t shard = 0; shard < plan.shard_count(); ++shard) {
    if (!is_finished(shard)) return Work::share_done;
  }
  return Work::shards_done;
}

Step decide(const Situation& now) {
  switch (now.publishing) {
    case Publishing::incomplete: return Step::withdraw;
    case Publishing::clearing: return decide_while_clearing(now);
    case Publishing::moving: return Step::move_in;
    case Publishing::blocked: return now.overwrite ? Step::move_in : Step::refuse;
    case Publishing::moved:
    case Publishing::broken: return Step::discard;
    case Publishing::none: break;
  }
  if (now.existing == Existing::same_bytes) return Step::finish;
  // A run that was already replacing these files has compared them before.
  if (now.existing == Existing::same_sizes && !(now.overwrite && now.resumes_replacing))
    return Step::compare;
  if (now.existing != Existing::none && !now.overwrite) return Step::refuse;
  switch (now.work) {
    case Work::share_done: return Step::leave_to_others;
    case Work::shards_done: return Step::write_rest;
    case Work::done: return Step::announce;
    default: return Step::write_shards;
  }
}

Situation assess(const Plan& plan, std::span<const size_t> share, bool overwrite,
                 const DestinationState& state, const RunMemory& memory) {
  const Sizes sizes = sizes_of(state.existing);
  return {
      .existing = assess_existing(plan, state.existing, memory.verdict),
      .work = assess_work(plan, share, state.finished),
      .publishing = state.publication ? assess_publication(plan, *state.publication, sizes)
                                      : Publishing::none,
      .rivals = std::ranges::any_of(state.others, &WorkName::is_publication),
      .overwrite = overwrite,
      .single_file = plan.single_file(),
      .resumes_replacing = !state.finished.empty() && !memory.moved_files,
  };
}

}  // namespace unquant
