#include "destination/work_folder.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <random>

#include "core/text.h"

namespace unquant {
namespace {

constexpr std::string_view scratch_suffix = ".tmp";
constexpr std::string_view unsynced = "unsynced-";

// A live writer touches its file many times a second.
constexpr auto abandoned_after = std::chrono::hours(1);

// With all that a work folder adds to it, a name must fit in 255 bytes.
constexpr size_t longest_file_name = 150;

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

WorkFolder::WorkFolder(const Plan& plan, std::string fingerprint, Tags relaxed, bool sync)
    : plan_(plan),
      name_{plan.single_file ? plan.files.front().name.string().substr(0, longest_file_name) : "",
            std::move(fingerprint)},
      relaxed_(std::move(relaxed)),
      sync_(sync),
      boot_(boot_id()) {}

bool WorkFolder::accepts(const Tags& relaxed) const {
  return std::ranges::includes(relaxed_, relaxed);
}

void WorkFolder::create() {
  const size_t known = created_.size();
  make_folders(path(), created_);
  for (size_t i = known; sync_ && i < created_.size(); ++i) sync_path(folder_of(created_[i]));
}

FinishedFiles WorkFolder::finished_in(const WorkName& folder, const Tags& relaxed) const {
  const Path path = path_of(folder);
  FinishedFiles found;
  for (const std::string& name : list_folder(path)) {
    const auto file = parse_count(split(name, '+').front());
    if (!file || *file >= plan_.files.size()) continue;
    FinishedFile entry{name, tags_in(name)};
    entry.synced = entry.relaxed.erase(fmt::format("{}{}", unsynced, boot_)) == 0;
    // The tag of another boot is still among them, and no run accepts that.
    if (!std::ranges::includes(relaxed, entry.relaxed)) continue;
    const auto present = find_file(path / name);
    if (present && present->size == plan_.files[*file].size) found.emplace(*file, std::move(entry));
  }
  return found;
}

Path WorkFolder::claim(size_t file) const {
  return path() / fmt::format("{}.{}-{}-{:08x}{}", file, process_space(boot_), getpid(),
                              std::random_device()(), scratch_suffix);
}

void WorkFolder::commit(const Path& scratch, size_t file, const Tags& relaxed) const {
  std::string name = std::to_string(file) + tags_text(relaxed);
  if (!sync_) name += fmt::format("+{}{}", unsynced, boot_);
  if (!try_rename(scratch, path() / name))
    fail(Code::not_found, {scratch.string()}, "another run has moved it");
  if (sync_ && plan_.files[file].role == FileRole::shard) sync_path(path());
}

void WorkFolder::remove_stale_scratch() const {
  const auto done = finished();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  for (const std::string& name : list_folder(path())) {
    const auto parts = split(name, '.');
    if (parts.size() != 3 || !name.ends_with(scratch_suffix)) continue;
    const auto writer = split(parts[1], '-');
    const auto process = writer.size() == 3 ? parse_count(writer[1]) : std::nullopt;
    const auto file = find_file(path() / name);
    const bool dead = process && writer[0] == process_space(boot_) && is_dead(*process);
    const bool idle = file && now - std::chrono::nanoseconds(file->modified_ns) > abandoned_after;
    if (dead || idle || done.contains(parse_count(parts[0]).value_or(SIZE_MAX)))
      remove_quietly(path() / name);
  }
}

void WorkFolder::remove_if_unused() {
  remove_if_empty(path());
  for (; !created_.empty(); created_.pop_back()) remove_if_empty(created_.back());
}

}  // namespace unquant
