// huggingface_hub's cache, which is only ever read:
//
//   models--OWNER--NAME/refs/REV               a commit, as text
//                       snapshots/COMMIT/PATH  a link to ../blobs/CONTENT_ID, or the file itself
//                       trees/COMMIT.json      the commit's files, if a download has listed them
#pragma once

#include "io/store.h"
#include "remote/address.h"

namespace unquant::remote {

/// What the cache has of one commit, which may be nothing.
class Snapshot {
 public:
  Snapshot(const Path& cache, const Revision& revision, std::string commit);

  /// Follows the cache's own record of the revision. Nothing if it has none.
  static std::optional<Snapshot> find_offline(const Path& cache, const Revision& revision);

  const std::string& commit() const { return commit_; }

  std::optional<FileInfo> find(const std::string& path) const;
  std::vector<std::string> list(const std::string& folder) const;

  /// The files that the commit has, fetched or not, as far as the cache has a record of them.
  std::vector<Path> recorded_paths() const;

  /// The same that a listing gives, if the file is a link to a blob.
  std::optional<std::string> content_id(const std::string& path) const;

  /// The file, under the name and the description that it has as part of the repository.
  std::unique_ptr<Input> open(const std::string& path, const std::string& name,
                              const FileInfo& info) const;

 private:
  std::string commit_;
  Path folder_;
  std::unique_ptr<Store> files_ = open_local_store(IoMethod::automatic);
};

}  // namespace unquant::remote
