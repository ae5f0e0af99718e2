#include "destination/decision.h"

#include <algorithm>

namespace unquant {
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
      .single_file = plan.single_file,
      .resumes_replacing = !state.finished.empty() && !memory.moved_files,
  };
}

}  // namespace unquant
