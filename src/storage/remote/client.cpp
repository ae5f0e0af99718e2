#include "storage/remote/client.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>
#include <tuple>

#include "base/text.h"
#include "base/threads.h"

namespace unquant::remote {
namespace {

constexpr size_t most_redirects = 20;
constexpr std::array<u64, 5> seconds_before_retry{1, 2, 4, 8, 8};
constexpr u64 longest_wait_seconds = u64{24} * 60 * 60;

/// The Hub's largest answer, a page of a listing, has about 1 MB.
constexpr u64 longest_answer = 64 * MiB;

class AnswerReceiver final : public Receiver {
 public:
  explicit AnswerReceiver(const Request& request) : request_(request) {}

  void begin(const Response& /*response*/) override {}

  bool take(std::string_view bytes) override {
    if (text_.append(bytes).size() <= longest_answer) return true;
    give_up(Code::network_error, request_.subject,
            "the answer of {} about {} is over the limit of 64 MiB", request_.url.authority,
            request_.subject.name);
  }

  std::string release() { return std::move(text_); }

 private:
  const Request& request_;
  std::string text_;
};

}  // namespace

/// A connection, borrowed for one exchange.
class Client::Lease {
 public:
  explicit Lease(Client& client) : client_(client) {
    std::unique_lock lock(client_.mutex_);
    client_.disown_inherited_connections();
    wait_until(client_.returned_, lock, [&] { return client_.lent_ < most_connections; });
    if (client_.idle_.empty()) {
      client_.idle_.reserve(most_connections);  // So that returning one cannot fail.
      connection_ = std::make_unique<Connection>(client_.environment_);
    } else {
      connection_ = std::move(client_.idle_.back());
      client_.idle_.pop_back();
    }
    ++client_.lent_;
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    const std::lock_guard lock(client_.mutex_);
    client_.idle_.push_back(std::move(connection_));
    --client_.lent_;
    client_.returned_.notify_one();
  }

  Connection* operator->() const { return connection_.get(); }

 private:
  Client& client_;
  std::unique_ptr<Connection> connection_;
};

Client::Client(Environment environment, Listeners listeners)
    : environment_(std::move(environment)), listeners_(std::move(listeners)), process_(getpid()) {}

Client::~Client() { disown_inherited_connections(); }

/// After a fork the parent goes on using the connections, so the child must not even close them.
void Client::disown_inherited_connections() {
  if (std::exchange(process_, getpid()) == getpid()) return;
  for (std::unique_ptr<Connection>& connection : idle_) std::ignore = connection.release();
  idle_.clear();
}

Response Client::send(const Request& request, Receiver& receiver) {
  const Subject& subject = request.subject;
  Url url = request.url;
  for (size_t redirects = 0; redirects <= most_redirects; ++redirects) {
    std::vector<std::string> headers{"Accept-Encoding: identity"};
    if (!request.range.empty()) headers.push_back("Range: bytes=" + request.range);
    const bool is_for_hub = subject.revision && url.origin() == environment_.endpoint.origin();
    const std::string sent = is_for_hub ? token() : "";
    if (!sent.empty()) headers.push_back("Authorization: Bearer " + sent);

    Response response = Lease(*this)->exchange(request.method, url, headers, receiver);
    if (response.status == 401 && !sent.empty() && renew_token(sent)) continue;
    // Messages mask only the token that the run began with.
    if (!sent.empty() && sent != environment_.token &&
        contains(response.header("x-error-message"), sent))
      response.headers.erase("x-error-message");
    if (!response.is_redirect()) return response;
    url = follow_safely(subject, url, std::string(response.header("location")));
    if (request.method == Method::head && url.origin() != response.url.origin()) {
      response.url = std::move(url);
      response.fault.clear();
      return response;
    }
  }
  give_up(Code::network_error, subject, "{} sends {} through more than {} redirects", url.authority,
          subject.name, most_redirects);
}

std::string Client::token() {
  const std::lock_guard lock(mutex_);
  return token_;
}

/// The token of a browser login expires, and huggingface_hub then writes a new one to its file.
bool Client::renew_token(const std::string& refused) {
  const std::lock_guard lock(mutex_);
  if (std::string latest = read_environment().token; !latest.empty()) token_ = std::move(latest);
  return token_ != refused;
}

Response Client::ask(const Request& request) {
  for (size_t retries = 0;;) {
    AnswerReceiver receiver(request);
    Response response = send(request, receiver);
    if (response.has_content()) response.body = receiver.release();
    if (!response.is_worth_retrying()) return response;
    back_off(request.subject, response, retries);
  }
}

void Client::back_off(const Subject& subject, const Response& failure, size_t& retries) {
  using Clock = std::chrono::steady_clock;
  if (retries == seconds_before_retry.size()) {
    give_up(Code::network_error, subject, "cannot get {} from {} in {} attempts: {}", subject.name,
            failure.url.authority, retries + 1, failure.outcome());
  }
  const u64 asked = std::min(failure.wait_asked(), longest_wait_seconds);
  const u64 seconds = std::max(seconds_before_retry[retries++], asked);
  const Clock::time_point end = Clock::now() + std::chrono::seconds(seconds);
  if (asked > 0) {
    // Every connection is asked to wait at the same time, so the wait is announced only once.
    const std::lock_guard lock(mutex_);
    if (end > announced_until_) {
      announced_until_ = end + std::chrono::seconds(1);
      listeners_.waiting(fmt::format("Waiting {} s, as {} asks ({}{}).", seconds,
                                     failure.url.authority, failure.outcome(),
                                     failure.status == 429 ? ", a rate limit" : ""));
    }
  }
  while (Clock::now() < end) {
    check_interrupt();
    std::this_thread::sleep_until(std::min(end, Clock::now() + poll_interval));
  }
}

Url follow_safely(const Subject& subject, const Url& from, const std::string& reference) {
  std::optional<Url> to = from.follow(reference);
  if (to && (to->scheme == "https" || (to->scheme == "http" && from.scheme == "http")))
    return std::move(*to);
  give_up(
      Code::network_error, subject, "{} answers for {} with a redirect {}, which is not followed",
      from.authority, subject.name,
      to ? fmt::format("from {} to {}", from.scheme, to->scheme) : "to a URL that is not valid");
}

namespace {

/// Formats "HTTP 403: 'the server's own words'", masking any secrets that the server has echoed.
std::string status_and_reason(const Request& request, const Response& response,
                              const Environment& environment) {
  std::string reason(response.header("x-error-message"));
  if (reason.empty()) return response.outcome();
  std::vector<std::string> secrets{environment.token};
  for (const Url* url : {&request.url, &response.url})
    std::ranges::move(url->secrets(), std::back_inserter(secrets));
  constexpr std::string_view mask = "***";
  for (const std::string& secret : secrets) {
    for (size_t at = reason.find(secret); !secret.empty() && at != std::string::npos;
         at = reason.find(secret, at + mask.size()))
      reason.replace(at, secret.size(), mask);
  }
  return fmt::format("{}: {}", response.outcome(), quote(printable(without_url_secrets(reason))));
}

[[noreturn]] void fail_missing_or_private(const Subject& subject, const Response& response,
                                          const Environment& environment) {
  if (!subject.revision) {
    give_up(Code::not_found, subject,
            "{} does not exist, or is private ({}); HF_TOKEN is used only for the Hub's models",
            subject.name, response.outcome());
  }
  give_up(Code::not_found, subject, "{} has no repository {}, or it is private; set HF_TOKEN to {}",
          environment.endpoint.authority, subject.revision->repository,
          environment.token.empty()
              ? "a token that may read it"
              : fmt::format("another token than that in {}", environment.token_source));
}

/// Throws if the Hub's X-Error-Code is a known one, since that says more than the status does.
void check_error_code(const Subject& subject, const Response& response,
                      const Environment& environment) {
  const std::string_view code = response.header("x-error-code");
  const std::string& repository = subject.revision ? subject.revision->repository : subject.name;
  if (code == "RepoNotFound") fail_missing_or_private(subject, response, environment);
  if (code == "GatedRepo") {
    give_up(
        Code::no_access, subject,
        "{} is gated: accept its terms on its page, and set HF_TOKEN to a token of that account",
        repository);
  }
  if (code == "RevisionNotFound" && subject.revision) {
    give_up(Code::not_found, subject, "{} has no revision {}", repository,
            quote(subject.revision->name));
  }
  if (code == "EntryNotFound" && !subject.path.empty())
    give_up(Code::not_found, subject, "{} has no file {}", repository, quote(subject.path));
}

}  // namespace

void fail_refused(const Request& request, const Response& response,
                  const Environment& environment) {
  const Subject& subject = request.subject;
  const std::string& host = response.url.authority;
  check_error_code(subject, response, environment);
  if (response.status == 401) {
    constexpr std::string_view bad_token = "Invalid credentials in Authorization header";
    if (subject.revision && !environment.token.empty() &&
        (contains(response.header("x-error-message"), bad_token) ||
         contains(response.body, bad_token))) {
      give_up(Code::no_access, subject,
              "the token in {} was refused by {} for {}; run 'hf auth login', replace it with a "
              "valid one, or remove it",
              environment.token_source, host, subject.revision->repository);
    }
    fail_missing_or_private(subject, response, environment);
  }
  const std::string reason = status_and_reason(request, response, environment);
  if (response.status == 402 || response.status == 403)
    give_up(Code::no_access, subject, "{} refuses access to {} ({})", host, subject.name, reason);
  if (response.status == 404 || response.header("x-error-code").ends_with("NotFound"))
    give_up(Code::not_found, subject, "{} does not have {} ({})", host, subject.name, reason);
  give_up(Code::network_error, subject, "cannot get {} from {}: {}", subject.name, host, reason);
}

void fail_signature_refused(const Request& request, const Response& response,
                            const Environment& environment) {
  give_up(Code::no_access, request.subject, "{} refuses even a new signed URL for {} ({})",
          response.url.authority, request.subject.name,
          status_and_reason(request, response, environment));
}

void fail_offline(const Subject& subject) {
  give_up(Code::not_found, subject,
          "{} is not in the cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids fetching it; "
          "unset that",
          subject.name);
}

}  // namespace unquant::remote
