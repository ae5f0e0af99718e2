#include "storage/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>

#include "base/buffer.h"
#include "base/finding.h"

namespace unquant {

void fail_errno(std::string_view action, const Path& path) {
  const int error = errno;
  Code code = Code::io_error;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) code = Code::disk_full;
  if (error == ENOENT) code = Code::not_found;
  if (error == ENOMEM) code = Code::out_of_memory;
  fail(code, {path.string()}, "cannot {}: {}", action, std::generic_category().message(error));
}

Descriptor Descriptor::open(const Path& path, int flags, u32 permissions) {
  return Descriptor(retry([&] { return ::open(path.c_str(), flags | O_CLOEXEC, permissions); }));
}

bool Descriptor::close() { return !valid() || ::close(std::exchange(number_, -1)) == 0; }

bool Descriptor::close_unwritten() {
  Descriptor second(fcntl(number_, F_DUPFD_CLOEXEC, 0));
  return second.valid() && second.close() && close();
}

namespace {

bool leads_nowhere(int error) {
  // ESTALE is how NFS says that another machine removed the file.
  return error == ENOENT || error == ENOTDIR || error == ELOOP || error == ENAMETOOLONG ||
         error == ESTALE;
}

FileInfo from_stat(const struct stat& status) {
  FileInfo file;
  if (S_ISREG(status.st_mode)) file.kind = FileInfo::Kind::file;
  if (S_ISDIR(status.st_mode)) file.kind = FileInfo::Kind::folder;
  file.device = status.st_dev;
  file.inode = status.st_ino;
  file.size = static_cast<u64>(status.st_size);
  file.permissions = status.st_mode & 0777;
  file.modified_ns = static_cast<i64>(static_cast<u64>(status.st_mtim.tv_sec) * 1'000'000'000 +
                                      static_cast<u64>(status.st_mtim.tv_nsec));
  return file;
}

bool is_on_mount(const Path& path) { return medium_of(path) == Medium::mount; }

/// `file` is no link. Asking costs a round trip on NFS, so the files of a folder share the answer.
bool is_on_mount(const Path& file, u64 device) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, u64>, bool> folders;
  const std::lock_guard lock(mutex);
  const auto [folder, is_new] = folders.try_emplace({file.parent_path().native(), device});
  if (is_new) folder->second = is_on_mount(file);
  return folder->second;
}

u64 hash_of_resolved(const Path& path) {
  std::error_code error;
  const Path resolved = std::filesystem::weakly_canonical(std::filesystem::absolute(path), error);
  return std::hash<std::string>()((error ? path : resolved).native()) | 1;
}

struct CloseFolder {
  void operator()(DIR* folder) const { closedir(folder); }
};

}  // namespace

std::optional<FileInfo> find_file(const Path& path) {
  struct stat status {};
  int result = retry([&] { return lstat(path.c_str(), &status); });
  const bool plain = S_ISREG(status.st_mode);
  if (S_ISLNK(status.st_mode)) result = retry([&] { return stat(path.c_str(), &status); });
  if (result != 0) {
    if (!leads_nowhere(errno)) fail_errno("look at it", path);
    return std::nullopt;
  }
  FileInfo file = from_stat(status);
  if (plain ? is_on_mount(path, file.device) : is_on_mount(path))
    file.resolved_path = hash_of_resolved(path);
  return file;
}

FileInfo describe_open_file(const Descriptor& file, const Path& path) {
  struct stat status {};
  if (retry([&] { return fstat(file.number(), &status); }) != 0) fail_errno("look at it", path);
  FileInfo info = from_stat(status);
  info.resolved_path = find_file(path).value_or(FileInfo{}).resolved_path;
  return info;
}

bool is_own_output(const FileInfo& file) {
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int stream) {
    struct stat status {};
    return fstat(stream, &status) == 0 && status.st_dev == file.device &&
           status.st_ino == file.inode;
  });
}

bool name_exists(const Path& path) {
  struct stat status {};
  if (retry([&] { return lstat(path.c_str(), &status); }) == 0) return true;
  if (!leads_nowhere(errno)) fail_errno("look at it", path);
  return false;
}

bool is_file(const Path& path) { return find_file(path).value_or(FileInfo{}).is_file(); }

bool is_folder(const Path& path) { return find_file(path).value_or(FileInfo{}).is_folder(); }

Path folder_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

bool lies_in(const Path& path, const Path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

std::vector<std::string> list_folder(const Path& folder) {
  std::unique_ptr<DIR, CloseFolder> stream;
  if (retry([&] { return stream.reset(opendir(folder.c_str())), stream ? 0 : -1; }) != 0) {
    if (leads_nowhere(errno)) return {};
    fail_errno("list the folder", folder);
  }
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(stream.get());
    if (!entry) break;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0 && !leads_nowhere(errno)) fail_errno("list the folder", folder);
  std::ranges::sort(names);
  return names;
}

void make_folders(const Path& folder, std::vector<Path>& created) {
  if (is_folder(folder)) return;
  if (folder.has_parent_path() && folder.has_relative_path()) {
    make_folders(folder.parent_path(), created);
  }
  if (retry([&] { return mkdir(folder.c_str(), 0777); }) == 0) {
    created.push_back(folder);
  } else if (errno != EEXIST) {
    fail_errno("make the folder", folder);
  }
}

bool try_rename(const Path& from, const Path& to) {
  if (retry([&] { return rename(from.c_str(), to.c_str()); }) == 0) return true;
  if (errno == ENOENT || errno == ESTALE || errno == ENOTEMPTY || errno == EEXIST) return false;
  fail_errno("rename it to " + to.string(), from);
}

bool try_delete(const Path& path) {
  return retry([&] { return unlink(path.c_str()); }) == 0 || leads_nowhere(errno);
}

void remove_quietly(const Path& path) {
  // Another run may be removing the same tree, and an entry that vanishes aborts the walk.
  std::error_code error;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::filesystem::remove_all(path, error);
    if (!error) return;
  }
}

void remove_if_empty(const Path& folder) {
  retry([&] { return rmdir(folder.c_str()); });
}

bool sync_path(const Path& path) {
  const Descriptor file = Descriptor::open(path, O_RDONLY);
  if (file.valid() && retry([&] { return fsync(file.number()); }) == 0) return true;
  const int error = errno;
  if (leads_nowhere(error)) return false;
  // We may be allowed to write in a folder but not to read it. Some file systems cannot sync a
  // folder, and say so with EINVAL. A mount may sync only what is open for writing.
  if (error == (file.valid() ? EINVAL : EACCES) || is_on_mount(path)) return true;
  errno = error;
  fail_errno(file.valid() ? "sync it" : "open it", path);
}

std::optional<u64> free_space(const Path& path) {
  Path existing = path;
  while (!find_file(existing) && existing != folder_of(existing)) existing = folder_of(existing);
  struct statvfs status {};
  if (statvfs(existing.c_str(), &status) != 0 || status.f_blocks == 0) return std::nullopt;
  // A bucket has no limit, and claims more bytes than 64 bits can count.
  u64 bytes = 0;
  return __builtin_mul_overflow(status.f_bavail, status.f_frsize, &bytes) ? UINT64_MAX : bytes;
}

std::string first_line(const Path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

namespace {

bool is_resident(const Descriptor& file, u64 offset) {
  void* page = mmap(nullptr, page_size(), PROT_READ, MAP_SHARED, file.number(),
                    static_cast<off_t>(round_down(offset, page_size())));
  if (page == MAP_FAILED) return false;
  unsigned char state = 0;
  const bool known = mincore(page, page_size(), &state) == 0;
  munmap(page, page_size());
  return known && (state & 1) != 0;
}

}  // namespace

bool is_cached(const Descriptor& file, u64 size) {
  // Of a file that we may not write, Linux calls every page resident, even one far past its end.
  if (is_resident(file, size + GiB)) return false;
  constexpr u64 samples = 8;
  u64 resident = 0;
  for (u64 i = 0; i < samples; ++i)
    resident += is_resident(file, size / (2 * samples) * (2 * i + 1)) ? 1 : 0;
  return resident > samples / 2;
}

Medium medium_of(const Path& path) {
  struct statfs status {};
  for (Path at = path; retry([&] { return statfs(at.c_str(), &status); }) != 0;
       at = folder_of(at)) {
    if (at == folder_of(at)) return Medium::disk;
  }
  switch (static_cast<u32>(status.f_type)) {
    case 0x0102'1994:  // tmpfs
    case 0x8584'58F6:  // ramfs
      return Medium::memory;
    case 0x0000'6969:  // NFS
    case 0x0000'517B:  // SMB
    case 0xFE53'4D42:  // SMB2
    case 0xFF53'4D42:  // CIFS
    case 0x0BD0'0BD0:  // Lustre
    case 0x00C3'6400:  // Ceph
    case 0x4750'4653:  // GPFS
    case 0x1983'0326:  // BeeGFS
    case 0xAAD7'AAEA:  // PanFS
    case 0x1803'1977:  // WekaFS
    case 0x0102'1997:  // 9p
      return Medium::network;
    case 0x6573'5546: return Medium::mount;
    default: return Medium::disk;
  }
}

}  // namespace unquant
