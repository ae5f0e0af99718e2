// The HTTP client, and the errors that it throws when a server refuses a request.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/finding.h"
#include "storage/remote/connection.h"
#include "storage/remote/url.h"

namespace unquant::remote {

// The client sends requests from any thread over a few shared connections. It alone decides where a
// request goes, and so who sees the token.

/// What a request is about, in words that are safe to print.
struct Subject {
  std::string name;                    ///< As reports give it.
  std::optional<Revision> revision{};  ///< Set for the Hub only; no other gets the token.
  std::string path{};                  ///< In the repository.
};

/// Throws a fatal `Error`, since nothing more of a source can be trusted once its server fails.
template <class... Args>
[[noreturn]] void give_up(Code code, const Subject& subject, fmt::format_string<Args...> message,
                          Args&&... args) {
  Finding finding = make_finding(code, {subject.name}, message, std::forward<Args>(args)...);
  finding.fatal = true;
  throw Error(std::move(finding));
}

struct Request {
  const Subject& subject;
  Url url;
  /// A HEAD is not sent on to another origin, whose signed URLs may allow only GET. The response is
  /// then the redirect, with the URL that it leads to.
  Method method = Method::get;
  std::string range{};  ///< "FIRST-LAST"
};

/// Callbacks for messages that the user should see at once. Any thread may call them.
struct Listeners {
  std::function<void(std::string_view line)> pinned = [](std::string_view) {};
  std::function<void(std::string_view line)> waiting = [](std::string_view) {};
};

class Client {
 public:
  /// Servers limit each connection's rate, and 16 of them fill most links.
  static constexpr size_t most_connections = 16;

  Client(Environment environment, Listeners listeners);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  const Environment& environment() const { return environment_; }
  const Listeners& listeners() const { return listeners_; }

  /// Makes one attempt at the request, and follows its redirects.
  Response send(const Request& request, Receiver& receiver);

  /// Retries until the server gives an answer, which may be a refusal. The response holds the body.
  Response ask(const Request& request);

  /// Waits before another attempt and counts it in `retries`, or throws if there were enough.
  void back_off(const Subject& subject, const Response& failure, size_t& retries);

 private:
  class Lease;

  void disown_inherited_connections();
  std::string token();
  bool renew_token(const std::string& refused);

  Environment environment_;
  Listeners listeners_;

  std::mutex mutex_;
  std::condition_variable returned_;
  std::string token_ = environment_.token;
  std::vector<std::unique_ptr<Connection>> idle_;
  int process_;  // The id of the process that opened the connections.
  size_t lent_ = 0;
  std::chrono::steady_clock::time_point announced_until_;
};

/// Where a redirect or a link leads. Throws if that is less safe than where it came from.
Url follow_safely(const Subject& subject, const Url& from, const std::string& reference);

// These functions turn a server's refusal into a finding that says what to do about it.

/// Throws the `Error` for a response that is neither a success nor worth retrying.
[[noreturn]] void fail_refused(const Request& request, const Response& response,
                               const Environment& environment);

/// Like `fail_refused`, for a signed URL that is refused although it was just issued.
[[noreturn]] void fail_signature_refused(const Request& request, const Response& response,
                                         const Environment& environment);

[[noreturn]] void fail_offline(const Subject& subject);

}  // namespace unquant::remote
