#include "output/mount_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace unquant {
namespace {

using MarkerKind = Marker::Kind;

[[noreturn]] void fail_overtaken(const Path& path) {
  fail(Code::not_found, {path.string()}, "another run has got there first");
}

[[noreturn]] void fail_to_delete(const Path& path) {
  const int error = errno;
  fail(Code::io_error, {path.string()},
       "it must be replaced, but cannot be deleted: {}; mountpoint-s3 needs --allow-delete, and no "
       "other run may be writing it",
       std::generic_category().message(error));
}

/// False if it is there already.
bool create_marker(const Path& path, bool sync) {
  Descriptor file = Descriptor::open(path, O_WRONLY | O_CREAT | O_EXCL);
  if (!file.valid()) {
    if (errno == EEXIST) return false;
    fail_errno("create it", path);
  }
  if ((!sync || retry([&] { return fsync(file.number()); }) == 0) && file.close_unwritten())
    return true;
  const int error = errno;
  file.close();
  try_delete(path);
  errno = error;
  fail_errno("write it", path);
}

}  // namespace

void MountFolder::probe() {
  work_.create();
  probe_ = own(MarkerKind::probe);
  create_marker(path_of(*probe_), sync());
  const Marker renamed = own(MarkerKind::renamed);
  try {
    if (try_rename(path_of(*probe_), path_of(renamed))) {
      probe_ = renamed;
      memory_.placing = Placing::by_renaming;
    }
  } catch (const Error&) {
    memory_.placing = Placing::in_place;  // Each mount refuses with an errno of its own.
  }
  try_delete(path_of(*probe_));
}

void MountFolder::announce() {
  work_.create();
  const Marker announcement = own(MarkerKind::placing);
  create_marker(path_of(announcement), sync());
  memory_.announcement = announcement;
}

void MountFolder::require_deleting(const Path& file) const {
  if (probe_ && name_exists(path_of(*probe_)) && !try_delete(path_of(*probe_)))
    fail_to_delete(file);
}

bool MountFolder::is_announced() const {
  const auto& announcement = memory_.announcement;
  // A round's end marker is made before its announcement is deleted, and is deleted after that.
  // So the end is looked for first.
  return announcement && !name_exists(path_of({announcement->round, MarkerKind::abandoned})) &&
         !name_exists(path_of({announcement->round, MarkerKind::finished})) &&
         name_exists(path_of(*announcement));
}

void MountFolder::require_announced() const {
  if (!is_announced()) fail_overtaken(work_.path());
}

bool MountFolder::was_overtaken() {
  const bool was_announced = memory_.announcement && state_.has(*memory_.announcement);
  return lost_a_file_.exchange(false) || (was_announced && !is_announced());
}

/// No system call deletes a file on condition that it is unchanged. If this run stalls just before
/// deleting, another may put a new file under that name, and the new one is lost. That shows only
/// afterwards: the other run has made `rival_claim`, or has ended the round.
bool MountFolder::delete_final(const Path& path, const std::optional<Marker>& rival_claim) const {
  if (!try_delete(path)) return false;
  if ((rival_claim && name_exists(path_of(*rival_claim))) || !is_announced()) {
    const std::lock_guard lock(mutex_);
    memory_.may_have_deleted_new_file = true;
  }
  return true;
}

void MountFolder::clear(std::span<const ExistingFile> old) const {
  std::map<Path, Marker> claims;
  for (size_t file = 0; file < plan_.files.size(); ++file)
    claims.emplace(plan_.files[file].name, claim_of(file));
  for (const auto& [name, info] : old) {
    const Path path = plan_.folder / name;
    const auto claim = claims.find(name);
    require_announced();
    if (find_file(path) != info) fail_overtaken(path);
    if (!delete_final(path, claim == claims.end() ? std::nullopt : std::optional(claim->second)))
      fail_to_delete(path);
  }
  work_.sync_folders();
}

Marker MountFolder::claim_of(size_t file) const {
  return {state_.round, MarkerKind::claim,    file, turns_of(state_.turns, file),
          {},           work_.side_tags(file)};
}

Marker MountFolder::claim_after_ours(size_t file) const {
  Marker later = claim_of(file);
  ++later.turn;
  return later;
}

/// Claims the next turn at each file, and deletes what earlier turns have left of it. Their writer
/// may be alive. Either it sees the new claim and waits, or we see here that it has closed the
/// file.
void MountFolder::take(std::span<const size_t> files) const {
  std::set<size_t> inherited;
  for (const size_t file : files) {
    if (state_.claimed.contains(file)) {
      inherited.insert(file);
    } else if (name_exists(final_path(file))) {
      fail_overtaken(final_path(file));
    }
    if (!create_marker(path_of(claim_of(file)), sync())) fail_overtaken(final_path(file));
    const std::lock_guard lock(mutex_);
    unused_.insert(file);
    memory_.known_turns[file] = claim_of(file).turn + 1;
    memory_.began_side_files |= file >= plan_.shard_count();
  }
  if (!inherited.empty()) {
    for (const std::string& name : list_folder(work_.path())) {
      const auto marker = parse_marker(name);
      if (marker && marker->round == state_.round && marker->kind == MarkerKind::closed &&
          inherited.contains(marker->file) && !state_.has(*marker) &&
          std::ranges::includes(marker->tags, work_.side_tags(marker->file))) {
        fail_overtaken(final_path(marker->file));
      }
    }
  }
  require_announced();
  for (auto file = inherited.rbegin(); file != inherited.rend(); ++file) {
    // A rename that is still copying would lose its data. Ours replaces the file anyway.
    if (memory_.placing == Placing::by_renaming && state_.staged.contains(*file) &&
        plan_.files[*file].role < FileRole::index) {
      continue;
    }
    const Path path = final_path(*file);
    if (name_exists(path) && !delete_final(path, claim_after_ours(*file))) fail_to_delete(path);
  }
}

void MountFolder::hold(size_t file) const {
  std::unique_lock lock(mutex_);
  if (unused_.contains(file)) return;
  lock.unlock();
  take({&file, 1});
}

void MountFolder::keep_claim(size_t file) const {
  const std::lock_guard lock(mutex_);
  unused_.erase(file);
  handed_out_.erase(file);
}

void MountFolder::release_claims() {
  const std::set<size_t> not_created = std::exchange(handed_out_, {});
  for (const size_t file : std::exchange(unused_, {})) {
    if (try_delete(path_of(claim_of(file)))) memory_.known_turns[file] = claim_of(file).turn;
  }
  for (const size_t file : not_created) {
    if (name_exists(final_path(file))) lost_a_file_ = true;
  }
}

void MountFolder::prepare_to_place(std::span<const size_t> files) {
  // Leftovers go before anything is written, and with them an index or a config that came after.
  std::vector<size_t> leftovers;
  for (const size_t file : state_.claimed) {
    const bool ours = std::ranges::binary_search(files, file);
    const bool early = plan_.files[file].role >= FileRole::index && !state_.placed.contains(file);
    if ((ours || early) && name_exists(final_path(file))) leftovers.push_back(file);
  }
  if (!leftovers.empty()) {
    if (memory_.placing == Placing::in_place) require_deleting(final_path(leftovers.back()));
    take(leftovers);
  }
  std::set<Path> folders;
  for (const size_t file : files) folders.insert(folder_of(final_path(file)));
  for (const Path& folder : folders) work_.create(folder);
}

Path MountFolder::claim(size_t file) const {
  if (memory_.placing == Placing::by_renaming)
    return path_of({state_.round, MarkerKind::data, file, 0, work_.new_writer()});
  hold(file);
  const std::lock_guard lock(mutex_);
  handed_out_.insert(file);
  return final_path(file);
}

void MountFolder::confirm() const {
  if (memory_.placing == Placing::in_place) require_announced();
}

void MountFolder::commit(const Path& path, size_t file, const Tags& relaxed) const {
  Marker marker = claim_of(file);
  if (memory_.placing == Placing::by_renaming) {
    marker = parse_marker(path.filename().string()).value_or(marker);
    marker.kind = MarkerKind::staged;
  } else {
    require_announced();
    marker.kind = MarkerKind::closed;
  }
  marker.tags = work_.tags_for(file, relaxed);
  create_marker(path_of(marker), sync());
  keep_claim(file);
}

void MountFolder::abandon(const Path& path, size_t file) const {
  if (memory_.placing == Placing::by_renaming) {
    try_delete(path);
    return;
  }
  try {
    // The name may by now be another run's. But an empty shard, index or config is nobody's
    // finished work, and a run that was evicted just before creating it must not leave it to the
    // winner.
    const auto found = find_file(path);
    const bool stray = found && found->size == 0 && plan_.files[file].role != FileRole::side_file;
    const Marker later = claim_after_ours(file);
    if (name_exists(path_of(later))) {
      lost_a_file_ = true;
    } else if ((stray || is_announced()) && delete_final(path, later)) {
      const std::lock_guard lock(mutex_);
      handed_out_.erase(file);
      return;
    }
  } catch (const Error&) {
    // The file stays, and so must its claim.
  }
  keep_claim(file);
}

void MountFolder::move_in(size_t file) const {
  hold(file);
  Marker marker = parse_marker(state_.staged.at(file).name).value_or(Marker{});
  const Path data = path_of(marker.data());
  // Made first, so that a crash after the rename does not cost the file.
  marker.kind = MarkerKind::closed;
  marker.turn = claim_of(file).turn;
  create_marker(path_of(marker), sync());
  keep_claim(file);
  if (!try_rename(data, final_path(file))) fail_overtaken(data);
}

void MountFolder::remove_stale_data() const {
  std::map<std::string, Path> stale;  // By writer.
  for (const std::string& name : state_.markers) {
    const Marker marker = parse_marker(name).value_or(Marker{});
    if (marker.kind == MarkerKind::data && work_.has_left(marker.writer, path_of(marker)))
      stale.emplace(marker.writer, path_of(marker));
  }
  if (stale.empty()) return;
  // Listed again, because a writer may have finished its file and left since the last look.
  for (const std::string& name : list_folder(work_.path())) {
    const Marker marker = parse_marker(name).value_or(Marker{});
    if (marker.kind == MarkerKind::staged) stale.erase(marker.writer);
  }
  for (const auto& [writer, path] : stale) try_delete(path);
}

void MountFolder::end_round(const Path& folder, const Marker& end) const {
  try {
    create_marker(folder / end.text(), sync());
  } catch (const Error& error) {
    if (error.finding().code != Code::not_found) throw;
  }
  // The end goes last, since any marker that outlived it would count again.
  std::vector<std::pair<u64, Path>> ends;
  for (const std::string& name : list_folder(folder)) {
    const Round round = round_of(name).value_or(Round{});
    if (round.number > end.round) continue;
    if (round.ended) {
      ends.emplace_back(round.number, folder / name);
    } else if (!round_of(name)) {
      remove_quietly(folder / name);
    } else if (!try_delete(folder / name)) {
      return;
    }
  }
  std::ranges::sort(ends);
  for (const auto& [round, path] : ends) {
    if (!try_delete(path)) return;
  }
  remove_if_empty(folder);
}

void MountFolder::seal() const {
  if (state_.markers.empty()) return discard(work_.name());
  end_round(work_.path(), {state_.round, MarkerKind::finished});
}

void MountFolder::discard(const WorkName& other) const {
  const Path folder = work_.path_of(other);
  const auto names = list_folder(folder);
  if (names.empty()) return remove_if_empty(folder);
  const Round last = last_round(names);
  const Marker finished{last.number, MarkerKind::finished};
  const bool was_finished = std::ranges::binary_search(names, finished.text());
  end_round(folder, was_finished ? finished : Marker{last.number, MarkerKind::abandoned});
}

void MountFolder::leave() {
  std::set<std::string> kept;
  for (const auto& marker : {probe_, memory_.announcement}) {
    if (marker && name_exists(path_of(*marker)) && !try_delete(path_of(*marker)))
      kept.insert(marker->text());
  }
  if (!kept.empty()) {
    // Markers that cannot be deleted would make an old checkpoint look unfinished for ever. So if
    // the round has no others, it is ended.
    auto names = list_folder(work_.path());
    const Round last = last_round(names);
    std::erase_if(names, [&](const std::string& name) {
      return round_of(name).value_or(last).number != last.number || kept.contains(name);
    });
    if (names.empty()) discard(work_.name());
  }
  work_.remove_if_unused();
}

}  // namespace unquant
