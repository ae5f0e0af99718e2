#include "storage/remote/url.h"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "base/finding.h"
#include "base/text.h"
#include "storage/files.h"

namespace unquant::remote {
namespace {

using UrlHandle = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;
using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

bool set_url(const UrlHandle& url, const std::string& text) {
  // People and servers both leave spaces and other alphabets unencoded.
  constexpr unsigned lenient = CURLU_NON_SUPPORT_SCHEME | CURLU_ALLOW_SPACE | CURLU_URLENCODE;
  if (!url) throw std::bad_alloc();
  return text.find('\0') == std::string::npos &&
         curl_url_set(url.get(), CURLUPART_URL, text.c_str(), lenient) == CURLUE_OK;
}

std::string url_part(const UrlHandle& url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  curl_url_get(url.get(), part, &text, flags);
  const CurlText owner(text, curl_free);
  return text ? text : "";
}

Url take_apart(const UrlHandle& url) {
  const std::string port = url_part(url, CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return {.text = url_part(url, CURLUPART_URL),
          .scheme = lowercase(url_part(url, CURLUPART_SCHEME)),
          .authority = lowercase(url_part(url, CURLUPART_HOST)) + (port.empty() ? "" : ":" + port),
          .path = url_part(url, CURLUPART_PATH),
          .query = url_part(url, CURLUPART_QUERY),
          .password = url_part(url, CURLUPART_PASSWORD)};
}

/// Strips the credentials and the query from `rest`, the part of a URL after "://".
std::string_view without_credentials_and_query(std::string_view rest) {
  // A password that was typed as it is may have any character in it.
  const size_t at = rest.rfind('@');
  const size_t query = rest.find('?');
  const bool credentials =
      at != std::string_view::npos && (at < rest.find('/') || rest.find(':') < at);
  if (!credentials) return rest.substr(0, query);
  return query < at ? std::string_view() : rest.substr(0, query).substr(at + 1);
}

}  // namespace

std::optional<Url> Url::parse(const std::string& text) {
  const UrlHandle url(curl_url(), curl_url_cleanup);
  return set_url(url, text) ? std::optional(take_apart(url)) : std::nullopt;
}

std::optional<Url> Url::follow(const std::string& reference) const {
  const UrlHandle url(curl_url(), curl_url_cleanup);
  if (!set_url(url, text)) return std::nullopt;
  const std::string user = url_part(url, CURLUPART_USER);
  if (!set_url(url, reference)) return std::nullopt;
  if (!user.empty() && take_apart(url).origin() == origin()) {
    curl_url_set(url.get(), CURLUPART_USER, user.c_str(), 0);
    curl_url_set(url.get(), CURLUPART_PASSWORD, password.c_str(), 0);
  }
  return take_apart(url);
}

std::vector<std::string> Url::secrets() const {
  constexpr size_t shortest_key = 6;  // Shorter values, such as "true", are words of any message.
  std::vector<std::string> found{query, unescape(query), password, unescape(password)};
  for (const std::string_view field : split(query, '&')) {
    const std::string_view value = field.substr(field.find('=') + 1);
    if (value.size() >= shortest_key)
      found.insert(found.end(), {std::string(value), unescape(value)});
  }
  std::erase(found, "");
  std::ranges::sort(found, std::greater<>(), [](const std::string& part) { return part.size(); });
  return found;
}

std::string escape(std::string_view text) {
  if (text.empty()) return {};
  const CurlText escaped(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())),
                         curl_free);
  if (!escaped) throw std::bad_alloc();
  return escaped.get();
}

std::string escape_path(std::string_view path) {
  std::vector<std::string> parts;
  for (const std::string_view part : split(path, '/')) parts.push_back(escape(part));
  return join(parts, "/");
}

std::string unescape(std::string_view text) {
  if (text.empty()) return {};
  int length = 0;
  const CurlText plain(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &length), curl_free);
  if (!plain) throw std::bad_alloc();
  return {plain.get(), static_cast<size_t>(length)};
}

std::string without_url_secrets(std::string_view text) {
  std::vector<std::string> words;
  for (const std::string_view word : split(text, ' ')) {
    // Python's pathlib leaves only one of the two slashes.
    const size_t mark = word.find(":/");
    if (mark == std::string_view::npos) {
      words.emplace_back(word);
      continue;
    }
    const size_t start = mark + (word.substr(mark).starts_with("://") ? 3 : 2);
    const size_t end = word.find_last_not_of("';,") + 1;  // The sentence's own punctuation stays.
    words.emplace_back(word.substr(0, start))
        .append(without_credentials_and_query(word.substr(start, end - start)))
        .append(word.substr(end));
  }
  return join(words, " ");
}

namespace {

constexpr std::string_view default_revision = "main";

/// Removes the first part of `path`, with the slash after it, and returns that part.
std::string_view take_part(std::string_view& path) {
  const std::string_view part = path.substr(0, path.find('/'));
  path.remove_prefix(std::min(part.size() + 1, path.size()));
  return part;
}

/// Removes the revision from `path`. It is one component, except for a pull request's refs/pr/N.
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
  // The error does not quote an invalid URL, because there is no telling where its secrets are.
  std::optional<Url> url = Url::parse(text);
  if (!url) fail(Code::usage, {}, "an argument that starts with {} is not a valid URL", scheme);
  if (auto page = parse_hub_page(*url, endpoint)) return std::move(*page);
  return std::move(*url);
}

}  // namespace unquant::remote
