// The Hugging Face Hub: its API, and huggingface_hub's cache.
#pragma once

#include "storage/remote/client.h"
#include "storage/remote/url.h"
#include "storage/store.h"

namespace unquant::remote {

// The Hub's API gives a revision's commit, that commit's files, and each file's location.
// huggingface_hub's hf_api.py and file_download.py define the requests.

struct ListedFile {
  u64 size = 0;
  std::string content_id;  ///< A hash of the bytes.
  bool in_lfs = false;     ///< If so the hash is SHA-256; otherwise it is Git's blob hash.
  std::string xet_id{};    ///< The hash by which the Hub's storage may know the file.

  bool operator==(const ListedFile&) const = default;
};

/// By path. As in Git, a folder is only what the paths imply.
using Listing = std::map<std::string, ListedFile>;

/// Whether it is a relative path that leads to no folder above.
bool is_plain_path(std::string_view path);

/// Whether it is a SHA-1 or a SHA-256 in hexadecimal, as a commit or a content id is.
bool is_hash(std::string_view text);

/// Resolves a revision to a commit. Later requests name that, so a push mid-run changes nothing.
std::string pin_commit(Client& client, const Subject& repository, const Revision& revision);

Listing list_files(Client& client, const Subject& repository, const Revision& revision,
                   const std::string& commit);

/// Adds a page of the listing that `host` gave. No path that is accepted leads out of its folder.
void add_listing_page(std::string text, const Subject& repository, std::string_view host,
                      Listing& listing);

/// The URL that serves a file, or redirects to where it is stored.
Url file_url(const Url& endpoint, const Revision& revision, const std::string& commit,
             const std::string& path);

// huggingface_hub's cache, which is only ever read:
//
//   models--OWNER--NAME/refs/REV               a commit, as text
//                       snapshots/COMMIT/PATH  a link to ../blobs/CONTENT_ID, or the file itself
//                       trees/COMMIT.json      the commit's files, if a download has listed them

/// What the cache has of one commit, which may be nothing.
class Snapshot {
 public:
  Snapshot(const Path& cache, const Revision& revision, std::string commit);

  /// Follows the cache's own record of the revision. Nothing if it has none.
  static std::optional<Snapshot> find_offline(const Path& cache, const Revision& revision);

  const std::string& commit() const { return commit_; }

  std::optional<FileInfo> find(const std::string& path) const {
    return files_->find(folder_ / path);
  }
  std::vector<std::string> list(const std::string& path) const {
    return files_->list(folder_ / path);
  }
  std::unique_ptr<Input> open(const std::string& path) const {
    return files_->open(folder_ / path, Store::Content::weights);
  }

  /// The files that the commit has, fetched or not, as far as the cache has a record of them.
  std::vector<Path> recorded_paths() const;

  /// The content id that a listing would give, if the file is a link to a blob.
  std::optional<std::string> content_id(const std::string& path) const;

 private:
  std::string commit_;
  Path folder_;
  std::unique_ptr<Store> files_ = open_local_store(IoMethod::automatic);
};

}  // namespace unquant::remote
