#include "remote/address.h"

#include <algorithm>

#include "core/finding.h"
#include "core/text.h"
#include "io/locator.h"

namespace unquant::remote {
namespace {

constexpr std::string_view default_revision = "main";

/// Removes the first part of `path`, with the slash after it, and returns that part.
std::string_view take_part(std::string_view& path) {
  const std::string_view part = path.substr(0, path.find('/'));
  path.remove_prefix(std::min(part.size() + 1, path.size()));
  return part;
}

/// A revision is one part, except that of a pull request.
std::string take_revision(std::string_view& path) {
  std::string_view rest = path;
  if (take_part(rest) == "refs" && take_part(rest) == "pr") {
    if (const std::string_view number = take_part(rest); is_digits(number)) {
      path = rest;
      return fmt::format("refs/pr/{}", number);
    }
  }
  return std::string(take_part(path));
}

bool is_hub_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !is_one_of(name, {"", ".", ".."}) && std::ranges::all_of(name, allowed);
}

/// `revision` is as it was typed, if it was. `prefix` is what precedes the owner in reports.
HubAddress make_hub_address(std::string_view prefix, std::string_view owner, std::string_view name,
                            const std::optional<std::string>& revision, std::string path) {
  if (is_one_of(owner, {"datasets", "spaces", "buckets"}))
    fail(Code::usage, {}, "only the Hub's models can be read, not its {}", owner);
  if (!is_hub_name(owner) || !is_hub_name(name)) {
    fail(Code::usage, {},
         "a repository is named hf://OWNER/NAME[@REV][/PATH], where OWNER and NAME are both given "
         "and have only letters, digits, '-', '_' and '.'");
  }
  HubAddress address;
  address.revision = {fmt::format("{}/{}", owner, name),
                      revision ? unescape(*revision) : std::string(default_revision)};
  const std::string& chosen = address.revision.name;
  if (is_one_of(chosen, {"", ".", ".."}) || chosen.find('\0') != std::string::npos ||
      contains(revision.value_or(""), "?")) {
    fail(Code::usage, {}, "the revision of {} is empty or not valid; give a branch, tag or commit",
         address.revision.repository);
  }
  address.root =
      fmt::format("{}{}{}", prefix, address.revision.repository, revision ? "@" + *revision : "");
  path.erase(path.find_last_not_of('/') + 1);
  address.path = std::move(path);
  return address;
}

HubAddress parse_hf_name(std::string_view rest) {
  const bool typed = rest.starts_with("models/");
  if (typed) take_part(rest);
  const std::string_view owner = take_part(rest);
  const std::string_view name = rest.substr(0, rest.find_first_of("@/"));
  const bool has_revision = rest.substr(name.size()).starts_with('@');
  rest.remove_prefix(std::min(name.size() + 1, rest.size()));
  std::optional<std::string> revision;
  if (has_revision) revision = take_revision(rest);
  return make_hub_address(typed ? "hf://models/" : "hf://", owner, name, revision,
                          std::string(rest));
}

std::optional<HubAddress> parse_hub_page(const Url& url, const Url& endpoint) {
  // A link that was copied from the Hub means the same repository to those who use a mirror.
  const bool is_hub = is_one_of(url.authority, {"huggingface.co", "www.huggingface.co", "hf.co"});
  const std::string top =
      is_hub ? "/" : endpoint.path.substr(0, endpoint.path.find_last_not_of('/') + 1) + "/";
  if (!(is_hub || url.origin() == endpoint.origin()) || !url.path.starts_with(top))
    return std::nullopt;
  std::string_view rest = std::string_view(url.path).substr(top.size());
  const std::string_view owner = take_part(rest);
  const std::string_view name = take_part(rest);
  if (!is_hub_name(owner) || !is_hub_name(name)) return std::nullopt;
  std::optional<std::string> revision;
  if (!rest.empty()) {
    if (!is_one_of(take_part(rest), {"tree", "blob", "resolve"})) return std::nullopt;
    revision = take_revision(rest);
  }
  return make_hub_address("hf://", owner, name, revision, unescape(rest));
}

}  // namespace

Address parse_address(const std::string& text, const Url& endpoint) {
  const std::string scheme = lowercase(scheme_prefix(text));
  if (scheme == "hf://") return parse_hf_name(std::string_view(text).substr(scheme.size()));
  if (scheme != "http://" && scheme != "https://") {
    fail(Code::usage, {},
         "{} URLs cannot be read; give a path, such as a bucket's mount, or an hf://, https:// or "
         "http:// URL",
         scheme);
  }
  // It is not repeated, because there is no telling where its secrets are.
  std::optional<Url> url = Url::parse(text);
  if (!url) fail(Code::usage, {}, "an argument that starts with {} is not a valid URL", scheme);
  if (auto page = parse_hub_page(*url, endpoint)) return std::move(*page);
  return std::move(*url);
}

}  // namespace unquant::remote
