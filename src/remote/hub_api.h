// The Hub's three questions: which commit a revision is, which files that has, and where one is.
// huggingface_hub's hf_api.py and file_download.py define them.
#pragma once

#include "remote/client.h"

namespace unquant::remote {

struct ListedFile {
  u64 size = 0;
  std::string content_id;  ///< A hash of the bytes.
  bool in_lfs = false;  ///< Then that is their SHA-256, and otherwise Git's hash of them as a blob.
  std::string xet_id{};  ///< The hash by which the Hub's storage may know them.

  bool operator==(const ListedFile&) const = default;
};

/// By path. As in Git, a folder is only what the paths imply.
using Listing = std::map<std::string, ListedFile>;

/// Whether it is a relative path that leads to no folder above.
bool is_plain_path(std::string_view path);

/// Whether it is a SHA-1 or a SHA-256 in hexadecimal, as a commit or a content id is.
bool is_hash(std::string_view text);

/// Every later request names this commit, so a push during the run changes nothing.
std::string pin_commit(Client& client, const Subject& repository, const Revision& revision);

Listing list_files(Client& client, const Subject& repository, const Revision& revision,
                   const std::string& commit);

/// Adds a page of the listing that `host` gave. No path that is accepted leads out of its folder.
void add_listing_page(std::string text, const Subject& repository, std::string_view host,
                      Listing& listing);

/// The URL that serves a file, or redirects to where it is stored.
Url file_url(const Url& endpoint, const Revision& revision, const std::string& commit,
             const std::string& path);

}  // namespace unquant::remote
