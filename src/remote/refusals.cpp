#include "remote/refusals.h"

#include "core/text.h"

namespace unquant::remote {
namespace {

/// "HTTP 403: 'the server's own words'". A server may repeat what it was sent, secrets and all.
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

/// The Hub's own code says more than the status does.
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
