// URLs, as libcurl reads them, and how to speak of one without giving away its secrets.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace unquant::remote {

struct Url {
  std::string text;       ///< All of it. This is for requests, and never for people.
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

/// The same, but for the slashes.
std::string escape_path(std::string_view path);

std::string unescape(std::string_view text);

/// `text` without the credentials and queries of the URLs in it, even of those that are not valid.
std::string without_url_secrets(std::string_view text);

}  // namespace unquant::remote
