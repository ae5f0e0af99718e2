#include "output/work_folder.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <numeric>
#include <random>

#include "base/text.h"

namespace unquant {
namespace {

constexpr std::string_view scratch_suffix = ".tmp";
constexpr std::string_view unsynced = "unsynced-";

// A live writer touches its file many times a second.
constexpr auto abandoned_after = std::chrono::hours(1);

// With all that a work folder adds to it, a name must fit in 255 bytes.
constexpr size_t longest_file_name = 130;

/// Tells this boot of this machine from every other.
std::string boot_id() {
  std::string id = first_line("/proc/sys/kernel/random/boot_id");
  std::erase(id, '-');
  return id.empty() ? fmt::format("{:08x}", std::random_device()()) : id.substr(0, 16);
}

/// Process numbers mean something only within one boot and one container.
std::string process_space(const std::string& boot) {
  return fmt::format("{}_{:x}", boot, find_file("/proc/self/ns/pid").value_or(FileInfo{}).inode);
}

bool is_dead(u64 process) {
  if (kill(static_cast<pid_t>(process), 0) != 0) return errno == ESRCH;
  return contains(first_line(fmt::format("/proc/{}/stat", process)), ") Z ");
}

}  // namespace

std::vector<size_t> unfinished(std::vector<size_t> files, const FinishedFiles& finished) {
  std::erase_if(files, [&](size_t file) { return finished.contains(file); });
  return files;
}

std::vector<size_t> files_from(const Plan& plan, size_t first) {
  std::vector<size_t> files(plan.files.size() - first);
  std::iota(files.begin(), files.end(), first);
  return files;
}

std::string tags_text(const Tags& tags) {
  std::string text;
  for (const std::string& tag : tags) text.append("+").append(tag);
  return text;
}

Tags tags_in(std::string_view name) {
  const auto pieces = split(name, '+');
  Tags tags;
  for (const std::string_view tag : std::span(pieces).subspan(1)) tags.emplace(tag);
  return tags;
}

WorkFolder::WorkFolder(const Plan& plan, const Fingerprint& fingerprint, Tags relaxed, bool sync)
    : plan_(plan),
      name_{plan.file_name.substr(0, longest_file_name), fingerprint.shards},
      side_tag_("side-" + fingerprint.side_files),
      relaxed_(std::move(relaxed)),
      sync_(sync),
      boot_(boot_id()) {}

bool WorkFolder::accepts(Tags relaxed) const {
  relaxed.erase(side_tag_);
  return std::ranges::includes(relaxed_, relaxed);
}

Tags WorkFolder::side_tags(size_t file) const {
  return file < plan_.shard_count() ? Tags() : Tags{side_tag_};
}

Tags WorkFolder::tags_for(size_t file, Tags relaxed) const {
  relaxed.merge(side_tags(file));
  if (!sync_) relaxed.insert(fmt::format("{}{}", unsynced, boot_));
  return relaxed;
}

std::optional<FinishedFile> WorkFolder::usable(const std::string& name, const Tags& relaxed) const {
  FinishedFile file{name, tags_in(name)};
  file.synced = file.relaxed.erase(fmt::format("{}{}", unsynced, boot_)) == 0;
  file.relaxed.erase(side_tag_);
  // The tag of another boot, or of other side files, is still among them, and no run accepts that.
  if (!std::ranges::includes(relaxed, file.relaxed)) return std::nullopt;
  return file;
}

std::string WorkFolder::new_writer() const {
  return fmt::format("{}-{}-{:08x}", process_space(boot_), getpid(), std::random_device()());
}

bool WorkFolder::has_left(std::string_view writer, const Path& scratch) const {
  const auto parts = split(writer, '-');
  const auto process = parts.size() == 3 ? parse_count(parts[1]) : std::nullopt;
  if (process && parts[0] == process_space(boot_) && is_dead(*process)) return true;
  const auto file = find_file(scratch);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return file && now - std::chrono::nanoseconds(file->modified_ns) > abandoned_after;
}

void WorkFolder::create(const Path& folder) {
  const size_t known = created_.size();
  make_folders(folder, created_);
  for (size_t i = known; sync_ && i < created_.size(); ++i) sync_path(folder_of(created_[i]));
}

void WorkFolder::sync_folders() const {
  if (!sync_) return;
  sync_path(plan_.folder);
  for (const Path& folder : plan_.subfolders()) sync_path(folder);
}

FinishedFiles WorkFolder::finished_in(const WorkName& folder, const Tags& relaxed) const {
  const Path path = path_of(folder);
  FinishedFiles found;
  for (const std::string& name : list_folder(path)) {
    const auto file = parse_count(split(name, '+').front());
    auto entry = usable(name, relaxed);
    if (!file || *file >= plan_.files.size() || !entry) continue;
    const auto present = find_file(path / name);
    if (present && present->size == plan_.files[*file].size)
      found.emplace(*file, std::move(*entry));
  }
  return found;
}

Path WorkFolder::claim(size_t file) const {
  return path() / fmt::format("{}.{}{}", file, new_writer(), scratch_suffix);
}

void WorkFolder::commit(const Path& scratch, size_t file, const Tags& relaxed) const {
  if (!try_rename(scratch, path() / (std::to_string(file) + tags_text(tags_for(file, relaxed)))))
    fail(Code::not_found, {scratch.string()}, "another run has moved it");
  if (sync_ && plan_.files[file].role == FileRole::shard) sync_path(path());
}

void WorkFolder::retract(const Path& /*scratch*/, size_t file) const {
  for (const std::string& name : list_folder(path())) {
    if (parse_count(split(name, '+').front()) == file) remove_quietly(path() / name);
  }
}

void WorkFolder::remove_stale_scratch() const {
  const auto done = finished();
  for (const std::string& name : list_folder(path())) {
    const auto parts = split(name, '.');
    if (parts.size() != 3 || !name.ends_with(scratch_suffix)) continue;
    if (has_left(parts[1], path() / name) ||
        done.contains(parse_count(parts[0]).value_or(SIZE_MAX)))
      remove_quietly(path() / name);
  }
}

void WorkFolder::remove_if_unused() {
  remove_if_empty(path());
  for (; !created_.empty(); created_.pop_back()) remove_if_empty(created_.back());
}

}  // namespace unquant
