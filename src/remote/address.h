// What a URL on the command line stands for:
//
//   hf://[models/]OWNER/NAME[@REV][/PATH]              something in a repository of the Hub
//   ENDPOINT/OWNER/NAME[/tree|blob|resolve/REV/PATH]   the same, as a browser shows it; the Hub
//                                                      counts as ENDPOINT under any mirror
//   any other http:// or https:// URL                  one file, with nothing beside it
#pragma once

#include <variant>

#include "remote/url.h"

namespace unquant::remote {

struct Revision {
  std::string repository;  ///< OWNER/NAME
  std::string name;        ///< A branch, a tag, refs/pr/N or a commit.

  bool operator==(const Revision&) const = default;
};

struct HubAddress {
  Revision revision;
  std::string root;  ///< How reports name the top of the repository: hf://OWNER/NAME[@REV]
  std::string path;  ///< From there; empty for the top itself.
};

using Address = std::variant<HubAddress, Url>;

/// Throws a usage `Error` if `text` has none of the forms.
Address parse_address(const std::string& text, const Url& endpoint);

}  // namespace unquant::remote
