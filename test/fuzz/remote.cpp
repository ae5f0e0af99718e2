// Whatever a user types or a server answers, no path leaves its folder, no secret is repeated, and
// no range lies outside its file. Nothing here makes a request.
#include <algorithm>

#include "base/text.h"
#include "require.h"
#include "storage/remote/hub.h"

namespace unquant::remote {
namespace {

const Url& endpoint() {
  static const Url url = Url::parse("https://hub.test/top").value_or(Url{});
  return url;
}

void check_address(const std::string& text) {
  const Address address = parse_address(text, endpoint());
  const auto* hub = std::get_if<HubAddress>(&address);
  if (!hub) return require(std::get<Url>(address).is_http(), "a plain URL is HTTP");

  if (hub->revision.name == "refs") return;  // With the path "pr/1", it reads as a pull request.
  const Address again = parse_address(hub->root + "/" + hub->path, endpoint());
  require(std::get<HubAddress>(again).revision == hub->revision, "a name keeps its revision");
  require(std::get<HubAddress>(again).path == hub->path, "a name keeps its path");
}

void check_listing(const std::string& text) {
  Listing listing;
  add_listing_page(text, {"hf://a/b"}, "hub.test", listing);
  for (const auto& [path, file] : listing) {
    require(Path("/top/" + path).lexically_normal() == "/top/" + path, "paths stay inside");
    const Url url = file_url(endpoint(), {"a/b", "main"}, "0", path);
    require(url.origin() == endpoint().origin() && url.query.empty() &&
                unescape(url.path) == "/top/a/b/resolve/0/" + path,
            "a file's URL names that file");
  }
}

void check_headers(const std::string& text) {
  if (const auto range = parse_content_range(text))
    require(range->first <= range->last && range->last < range->total, "a range is in its file");

  Response response;
  response.headers = {{"link", text}, {"ratelimit", text}};
  require(response.wait_asked() == 0 || text.find_first_of("123456789") != std::string::npos,
          "a wait is one that was stated");
  if (const auto next = response.next_page())
    require(contains(text, "<" + *next + ">"), "a link is one that was stated");
}

void check_redirect(const std::string& text) {
  require(follow_safely({"hf://a/b"}, endpoint(), text).scheme == "https", "TLS is never left");
}

void check_discretion(const std::string& text) {
  if (contains_any(text, {" ", "\x01"})) return;
  const std::string shown =
      without_url_secrets("see https://u:\x01" + text + "@h/" + text + "?\x01");
  require(!contains(shown, "\x01"), "no password or query is shown");
}

}  // namespace
}  // namespace unquant::remote

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace unquant::remote;
  const std::string text(data, size);
  for (const auto check :
       {check_address, check_listing, check_headers, check_redirect, check_discretion}) {
    try {
      check(text);
    } catch (const unquant::Error&) {
      continue;  // A refusal is a good answer.
    }
  }
  return 0;
}
