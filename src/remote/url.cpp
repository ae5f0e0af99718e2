#include "remote/url.h"

#include <curl/curl.h>

#include <algorithm>
#include <memory>

#include "core/text.h"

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

/// Of what follows "://".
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

}  // namespace unquant::remote
