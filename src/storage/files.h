// This machine's file systems: system calls, paths, files and folders, and kinds of storage.
#pragma once

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/integers.h"

namespace unquant {

// The conventions of system calls: descriptors, interruptions and errno.

using Path = std::filesystem::path;

/// The permissions of a new file, before the umask narrows them.
inline constexpr u32 usual_permissions = 0666;

/// Throws the `Error` for `errno`: "cannot <action>: <reason>".
[[noreturn]] void fail_errno(std::string_view action, const Path& path);

/// Repeats a system call for as long as a signal interrupts it.
auto retry(const auto& call) {
  while (true) {
    const auto result = call();
    if (result != -1 || errno != EINTR) return result;
  }
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  /// Not valid, with `errno` set, if the file cannot be opened.
  static Descriptor open(const Path& path, int flags, u32 permissions = usual_permissions);

  bool valid() const { return number_ >= 0; }
  int number() const { return number_; }

  /// False, with `errno` set, if closing reported a failed write.
  bool close();

  /// Closes a new, empty file on a mount twice, the first time through a duplicate descriptor.
  /// rclone stores such a file only at its second close. With none, it stores it in the background,
  /// perhaps after we have deleted it again.
  bool close_unwritten();

 private:
  int number_;
};

// Paths that may be URLs.

/// The "scheme://" that `text` starts with; empty if it is no URL.
inline std::string_view scheme_prefix(std::string_view text) {
  const auto in_scheme = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '+' || c == '-' || c == '.';
  };
  const size_t length = text.find("://");
  if (length == std::string_view::npos || std::isalpha(static_cast<unsigned char>(text[0])) == 0 ||
      !std::ranges::all_of(text.substr(0, length), in_scheme))
    return {};
  return text.substr(0, length + 3);
}

inline bool is_url(const Path& path) { return !scheme_prefix(path.native()).empty(); }

/// `path` without "." and "..", by its spelling. A URL keeps its two slashes.
inline Path tidy(const Path& path) {
  const std::string prefix(scheme_prefix(path.native()));
  if (prefix.empty()) return path.lexically_normal();
  return prefix + Path(path.native().substr(prefix.size())).lexically_normal().native();
}

// Looking at, moving and removing files and folders. Failures throw `Error`.

struct FileInfo {
  enum class Kind : u8 { file, folder, other };

  Kind kind = Kind::other;
  u64 device = 0;
  u64 inode = 0;
  u64 size = 0;
  i64 modified_ns = 0;
  /// On a mount, where inode numbers come and go, a hash of the resolved path. Elsewhere 0.
  u64 resolved_path = 0;
  u32 permissions = 0777;

  bool is_file() const { return kind == Kind::file; }
  bool is_folder() const { return kind == Kind::folder; }

  /// Whether both describe one file, perhaps at different times.
  bool same_inode(const FileInfo& other) const {
    if (resolved_path != 0 || other.resolved_path != 0) return resolved_path == other.resolved_path;
    return device == other.device && inode == other.inode;
  }
  bool operator==(const FileInfo& other) const {
    return same_inode(other) && kind == other.kind && size == other.size &&
           modified_ns == other.modified_ns;
  }
};

/// Follows links. Nothing if the path leads nowhere.
std::optional<FileInfo> find_file(const Path& path);
FileInfo describe_open_file(const Descriptor& file, const Path& path);

/// Whether this process's standard output or error goes to that file.
bool is_own_output(const FileInfo& file);

/// Unlike `find_file`, true for a broken link.
bool name_exists(const Path& path);
bool is_file(const Path& path);
bool is_folder(const Path& path);

/// The folder that holds `path`; "." for a bare name.
Path folder_of(const Path& path);

/// Whether `path` lies in `folder`, at any depth, by its spelling.
bool lies_in(const Path& path, const Path& folder);

/// The names in a folder, sorted. Empty if there is no such folder.
std::vector<std::string> list_folder(const Path& folder);

/// Makes `folder` and its parents. Adds those that were new to `created`, outermost first.
void make_folders(const Path& folder, std::vector<Path>& created);

/// False if `from` or the folder of `to` is gone, or if `to` is a folder with contents.
bool try_rename(const Path& from, const Path& to);

/// Deletes a file or a link, if it is there. False, with `errno` set, if it stays.
bool try_delete(const Path& path);

/// Removes a file, or a folder with all in it, as far as it can. Links are not followed.
void remove_quietly(const Path& path);
void remove_if_empty(const Path& folder);

/// Makes a file's contents, or a folder's entries, durable. False if it is gone.
bool sync_path(const Path& path);

/// Bytes that can be written under `path`, which need not exist yet. Nothing if unknown.
std::optional<u64> free_space(const Path& path);

/// The first line of a small file, such as one in /proc; empty if it cannot be read.
std::string first_line(const Path& path);

/// Whether most of a file is known to be in the page cache, going by a few samples.
bool is_cached(const Descriptor& file, u64 size);

// What kind of storage a file is on, which decides how it is best read and written.

/// In order of distance.
enum class Medium : u8 {
  memory,   ///< tmpfs, or a disk's file that is in the page cache.
  disk,     ///< This machine's own.
  network,  ///< NFS, SMB and cluster file systems.
  mount,    ///< FUSE, which is how object stores are mounted.
  web,
};

/// Whether a read costs a round trip, so that many large ones must be under way at once.
constexpr bool is_far(Medium medium) { return medium >= Medium::network; }

/// Direct I/O wants offsets, lengths and addresses to be multiples of this, or of a divisor of it.
inline constexpr u64 sector_bytes = 4 * KiB;

/// Smaller transfers go through the page cache, which merges them.
inline constexpr u64 least_direct_bytes = 256 * KiB;

/// The medium of the file system which holds `path`, or its nearest parent that exists.
Medium medium_of(const Path& path);

}  // namespace unquant
