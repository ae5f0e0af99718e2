// Where a source's files are. Nothing above this folder reaches them in any other way.
#pragma once

#include <memory>

#include "storage/input.h"

namespace unquant {

/// The largest index or config that is read.
inline constexpr u64 max_text_file_bytes = 256 * MiB;

/// A snapshot of names, sizes and identities: a question that is asked twice gets the same answer,
/// and an `Input` fails if its file is no longer the one that `find` described. Any thread may ask.
class Store {
 public:
  /// Weights are read in the way that `--io` chooses, and all else plainly.
  enum class Content : u8 { weights, other };

  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// Follows links. Nothing if the path leads nowhere.
  virtual std::optional<FileInfo> find(const Path& path) const = 0;

  /// The names in a folder, sorted, broken links included. Empty if there is no such folder.
  virtual std::vector<std::string> list(const Path& folder) const = 0;

  /// The absolute path of something that exists, with no link, "." or ".." in it.
  virtual Path resolve(const Path& path) const = 0;

  /// Throws `Error` unless `path` is a file.
  virtual std::unique_ptr<Input> open(const Path& path, Content content) const = 0;

  /// Throws the `Error` for a path that `find` did not find, with the reason if there is one.
  [[noreturn]] virtual void fail_missing(const Path& path) const;

  bool is_file(const Path& path) const { return find(path).value_or(FileInfo{}).is_file(); }
  bool is_folder(const Path& path) const { return find(path).value_or(FileInfo{}).is_folder(); }

  /// A whole index or config.
  std::string read_text(const Path& path) const;
};

/// This machine's file systems, as they are when each path is first asked about.
std::unique_ptr<Store> open_local_store(IoMethod method = IoMethod::read);

}  // namespace unquant
