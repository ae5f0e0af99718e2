#include "output/delivery_base.h"

#include "output/fill.h"

namespace unquant {

DeliveryBase::DeliveryBase(const DeliveryJob& job)
    : plan_(job.plan),
      source_(job.source),
      options_(job.options),
      work_(job.work),
      findings_(job.findings),
      report_(job.report),
      filler_(plan_, options_, findings_, job.progress),
      share_(share_of(plan_, options_.share.value_or(Share{}))) {}

std::optional<Verdict> DeliveryBase::compare(const std::vector<ExistingFile>& existing) {
  // With --overwrite, a job whose own share is right must still write it if another is not: the
  // new checkpoint is published whole.
  std::vector<size_t> files = options_.overwrite ? share_of(plan_, {}) : share_;
  for (const size_t file : files_from(plan_, plan_.shard_count())) files.push_back(file);
  const std::optional<bool> same = filler_.matches_destination(files);
  if (!same) return std::nullopt;
  return Verdict{existing, *same};
}

void DeliveryBase::report_reused(const FinishedFiles& finished) {
  report_.shards_reused = share_.size() - unfinished(share_, finished).size();
  for (const auto& [position, file] : finished) {
    if (file.relaxed.empty()) continue;
    // A strict run uses such a shard only if that very finding is allowed.
    findings_.add(
        make_finding(Code::relaxed_shard, {(plan_.folder / plan_.files[position].name).string()},
                     "an earlier run finished this shard, and met overflow, a zero scale or "
                     "values that are not finite in it"),
        findings_.policy().strict ? Severity::note : Severity::warning);
  }
}

void DeliveryBase::warn_of(const WorkName& other, bool removed_now) {
  const Path path = work_.path_of(other);
  if (other.stage == WorkName::Stage::discarded || last_round(list_folder(path)).ended) return;
  findings_.add(Code::other_work, {path.string()},
                "unfinished work of other options or sources is not used, and {}",
                removed_now ? "has been removed" : "will be removed after publishing");
}

void DeliveryBase::check_space(const FinishedFiles& finished, bool all_written) {
  for (const auto& files : {share_, files_from(plan_, plan_.shard_count())}) {
    for (const size_t file : unfinished(files, finished))
      report_.bytes_needed += all_written ? 0 : plan_.files[file].size;
  }
  report_.bytes_free = free_space(plan_.folder);
  if (!report_.bytes_free || report_.bytes_needed <= *report_.bytes_free) return;

  Finding finding =
      make_finding(Code::low_space, {plan_.folder.string()},
                   "{} are needed, but only {} are free; make room, or pass --allow low-space",
                   human_bytes(report_.bytes_needed), human_bytes(*report_.bytes_free));
  if (!findings_.policy().allows(Code::low_space)) throw Error(std::move(finding));
  findings_.add(std::move(finding));
}

void DeliveryBase::check_before_publishing() {
  if (plan_.maker) plan_.maker->reference().check_unchanged();
  source_.check_unchanged();
}

bool DeliveryBase::is_about_destination(const Error& error) const {
  const Path place = error.finding().location.file;
  // Unlike the plan's folder, this has no final slash. The folders above it are made with it.
  const Path folder = work_.path().parent_path();
  return !place.empty() && (lies_in(place, folder) || lies_in(folder, place));
}

void DeliveryBase::report_writing() {
  report_.bytes_written = filler_.bytes_written();
  report_.engine = filler_.engine_report();
  report_.unchecked = unchecked_sources(plan_, share_);
}

}  // namespace unquant
