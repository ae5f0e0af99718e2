// URLs: reading them, showing them without their secrets, and what one on the command line means.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace unquant::remote {

struct Url {
  std::string text;       ///< The whole URL, for requests only: it may hold secrets.
  std::string scheme;     ///< In lower case.
  std::string authority;  ///< The host in lower case, and the port unless it is the scheme's own.
  std::string path;       ///< Still percent-encoded, as are the rest.
  std::string query;
  std::string password;

  static std::optional<Url> parse(const std::string& text);

  /// Where a `Location` or a link leads from here.
  std::optional<Url> follow(const std::string& reference) const;

  bool is_http() const { return scheme == "http" || scheme == "https"; }

  /// Scheme, host and port, which together say who receives a request.
  std::string origin() const { return scheme + "://" + authority; }

  /// The texts in it that may grant access, longest first.
  std::vector<std::string> secrets() const;
};

/// Percent-encodes all but letters, digits and "-._~".
std::string escape(std::string_view text);

/// Like `escape`, but leaves slashes as they are.
std::string escape_path(std::string_view path);

std::string unescape(std::string_view text);

/// `text` without the credentials and queries of the URLs in it, even of those that are not valid.
std::string without_url_secrets(std::string_view text);

// What a URL on the command line stands for:
//
//   hf://[models/]OWNER/NAME[@REV][/PATH]              something in a repository of the Hub
//   ENDPOINT/OWNER/NAME[/tree|blob|resolve/REV/PATH]   the same, as a browser shows it; the Hub
//                                                      counts as ENDPOINT under any mirror
//   any other http:// or https:// URL                  one file, with nothing beside it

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
