#include "convert/work_folder.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <random>

#include "checkpoint/file_names.h"

namespace unquant {
namespace {

constexpr std::string_view scratch_suffix = ".tmp";
constexpr std::string_view unsynced = "unsynced-";

// A live writer touches its file many times a second.
constexpr auto abandoned_after = std::chrono::hours(1);

std::string_view caveat_name(OnOverflow overflow) {
  return overflow == OnOverflow::saturate ? "saturate" : "inf";
}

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

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; end != std::string_view::npos;
       text.remove_prefix(std::min(end + 1, text.size()))) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

bool is_dead(u64 process) {
  if (kill(static_cast<pid_t>(process), 0) != 0) return errno == ESRCH;
  return contains(first_line(fmt::format("/proc/{}/stat", process)), ") Z ");
}

}  // namespace

WorkFolder::WorkFolder(const Plan& plan, const std::string& fingerprint, Caveats accepted,
                       bool sync)
    : plan_(plan),
      // Files that are converted side by side must not take each other's work for their own.
      prefix_(plan.single_file
                  ? fmt::format(".{}{}", plan.files.front().name.string().substr(0, 200),
                                work_folder_mark)
                  : std::string(work_folder_mark)),
      name_(prefix_ + fingerprint),
      accepted_(accepted),
      sync_(sync),
      boot_(boot_id()) {}

Path WorkFolder::path(Stage stage) const {
  if (stage == Stage::filling) return plan_.folder / name_;
  return plan_.folder /
         fmt::format("{}{}", name_, stage == Stage::clearing ? clearing_suffix : publishing_suffix);
}

void WorkFolder::create() {
  const size_t known = created_.size();
  make_folders(path(), created_);
  for (size_t i = known; sync_ && i < created_.size(); ++i) sync_path(folder_of(created_[i]));
}

std::map<size_t, WorkFolder::Finished> WorkFolder::finished(Stage stage) const {
  std::map<size_t, Finished> found;
  for (const std::string& name : list_folder(path(stage))) {
    const auto parts = split(name, '+');
    const auto file = parse_count(parts.front());
    if (!file || *file >= plan_.files.size()) continue;
    Finished entry{name};
    bool usable = true;
    for (const std::string_view caveat : std::span(parts).subspan(1)) {
      if (caveat.starts_with(unsynced)) {
        entry.synced = false;
        usable &= caveat.substr(unsynced.size()) == boot_;
      } else {
        entry.relaxed = true;
        usable &= caveat == "zero-scale" ? accepted_.zero_scale
                                         : accepted_.overflow != OnOverflow::error &&
                                               caveat == caveat_name(accepted_.overflow);
      }
    }
    const auto present = usable ? find_file(path(stage) / name) : std::nullopt;
    if (present && present->size == plan_.files[*file].size) found.emplace(*file, std::move(entry));
  }
  return found;
}

Path WorkFolder::scratch_path(size_t file) const {
  return path() / fmt::format("{}.{}-{}-{:08x}{}", file, process_space(boot_), getpid(),
                              std::random_device()(), scratch_suffix);
}

void WorkFolder::commit(const Path& scratch, size_t file, const Caveats& caveats) const {
  std::string name = std::to_string(file);
  if (caveats.overflow != OnOverflow::error)
    name += fmt::format("+{}", caveat_name(caveats.overflow));
  if (caveats.zero_scale) name += "+zero-scale";
  if (!sync_) name += fmt::format("+{}{}", unsynced, boot_);
  if (!try_rename(scratch, path() / name)) throw Overtaken{};
  if (sync_ && plan_.files[file].role == PlannedFile::Role::shard) sync_path(path());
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

std::vector<Path> WorkFolder::others() const {
  std::vector<Path> found;
  for (const std::string& name : list_folder(plan_.folder)) {
    if (name.starts_with(prefix_) && !name.starts_with(name_) && is_work_folder_name(name))
      found.push_back(plan_.folder / name);
  }
  return found;
}

}  // namespace unquant
