// What a server has answered, and the headers of it that have a syntax of their own.
#pragma once

#include <map>

#include "base/integers.h"
#include "storage/remote/url.h"

namespace unquant::remote {

struct Response {
  Url url;  ///< That answered, after any redirects.
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By name in lower case.
  std::string body;   ///< Unless a `Receiver` took it. Of a refusal, only the start.
  std::string fault;  ///< Why the exchange broke off, if it did.
  bool fault_is_lasting = false;
  u64 retry_after = 0;  ///< The seconds that `Retry-After` asks a client to wait.

  /// Empty if there is none. Several of one name are joined with commas.
  std::string_view header(std::string_view name) const;

  bool has_content() const { return status == 200 || status == 206; }
  bool succeeded() const { return has_content() && fault.empty(); }
  bool is_redirect() const;

  /// Whether the same request may well succeed later.
  bool is_worth_retrying() const;

  /// What went wrong, for a message: the fault, or "HTTP 503".
  std::string outcome() const;

  /// The seconds that `Retry-After` or an exhausted `RateLimit` asks a client to wait; else 0.
  u64 wait_asked() const;

  /// The `Link` whose relation is "next".
  std::optional<std::string> next_page() const;
};

/// "bytes FIRST-LAST/TOTAL"
struct ContentRange {
  u64 first;
  u64 last;
  u64 total;
};

/// Nothing unless the range lies inside a known total.
std::optional<ContentRange> parse_content_range(std::string_view text);

/// Without white space at either end.
std::string_view trimmed(std::string_view text);

}  // namespace unquant::remote
