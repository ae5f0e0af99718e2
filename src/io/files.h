// Looking at, moving and removing files and folders. Failures throw `Error`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/integers.h"
#include "io/system.h"

namespace unquant {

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

/// The first line of a file of the kernel's; empty if there is none.
std::string first_line(const Path& path);

}  // namespace unquant
