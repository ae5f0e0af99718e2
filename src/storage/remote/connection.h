// One request and its answer, through libcurl, on a connection that is kept for the next.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <span>

#include "base/text.h"
#include "storage/files.h"
#include "storage/remote/url.h"

namespace unquant::remote {

struct Response {
  Url url;  ///< The URL that answered, after any redirects.
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By name in lower case.
  std::string body;   ///< Empty if a `Receiver` took it; cut short for a refusal.
  std::string fault;  ///< Why the exchange broke off, if it did.
  bool fault_is_lasting = false;
  u64 retry_after = 0;  ///< The seconds that `Retry-After` asks a client to wait.

  /// The header's value, or empty. Several headers of one name are joined with commas.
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

/// A Content-Range header: "bytes FIRST-LAST/TOTAL".
struct ContentRange {
  u64 first;
  u64 last;
  u64 total;
};

/// Nothing unless the range lies inside a known total.
std::optional<ContentRange> parse_content_range(std::string_view text);

// The settings that the environment holds, read as huggingface_hub reads them.

using Seconds = std::chrono::duration<double>;

struct Environment {
  Url endpoint;
  std::string token;         ///< Empty if there is none.
  std::string token_source;  ///< The variable or the file, for messages.
  Path cache;
  bool offline = false;
  Seconds patience{30};  ///< The silence that fails an attempt. Mirrors start slowly.
  std::string certificate_file;
  std::string certificate_folder;
};

/// Throws a usage `Error` if a setting makes no sense.
Environment read_environment();

/// How soon a transfer or a wait notices a signal.
inline constexpr std::chrono::milliseconds poll_interval{50};

/// Takes the body of a 200 or a 206 as it arrives. Either function may throw.
class Receiver {
 public:
  virtual ~Receiver() = default;

  /// Called first, with the headers, even if no body follows.
  virtual void begin(const Response& response) = 0;

  /// Returns false to hang up.
  virtual bool take(std::string_view bytes) = 0;
};

enum class Method : u8 { get, head };

/// A connection serves one thread at a time. It follows no redirect, and retries nothing.
class Connection {
 public:
  /// One socket goes to the Hub, and one to the server that stores its files.
  static constexpr long most_sockets = 2;

  explicit Connection(const Environment& environment);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  /// A failure of the network is part of the response. This throws only what `receiver` and
  /// `check_interrupt` do.
  Response exchange(Method method, const Url& url, std::span<const std::string> headers,
                    Receiver& receiver);

 private:
  struct Handles;

  std::unique_ptr<Handles> handles_;
  Seconds patience_;
};

}  // namespace unquant::remote
