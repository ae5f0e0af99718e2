// The Hub's three questions: which commit a revision is, which files that has, and where one is.
// huggingface_hub's hf_api.py and file_download.py define them.
#pragma once

#include "remote/client.h"

namespace unquant::remote {

struct ListedFile {
  u64 size = 0;
  std::string content_id;  ///< A hash of the bytes.

  bool operator==(const ListedFile&) const = default;
};

/// By path. As in Git, a folder is only what the paths imply.
using Listing = std::map<std::string, ListedFile>;

bool is_commit(std::string_view text);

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
