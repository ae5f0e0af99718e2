#include "storage/remote/response.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"

namespace unquant::remote {
namespace {

bool is_any_status(long status, std::initializer_list<long> choices) {
  return std::ranges::count(choices, status) > 0;
}

/// The value of `name` in a list such as `"api";r=0;t=55`, without quotes.
std::string_view parameter(std::string_view list, std::string_view name) {
  for (const std::string_view item : split(list, ';')) {
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos || lowercase(trimmed(item.substr(0, equals))) != name)
      continue;
    std::string_view value = trimmed(item.substr(equals + 1));
    if (value.starts_with('"')) value.remove_prefix(1);
    return value.substr(0, value.find_first_of("\","));
  }
  return {};
}

}  // namespace

std::string_view Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

bool Response::is_redirect() const {
  return is_any_status(status, {301, 302, 303, 307, 308}) && !header("location").empty();
}

bool Response::is_worth_retrying() const {
  if (is_one_of(header("x-error-code"),
                {"RepoNotFound", "RevisionNotFound", "EntryNotFound", "GatedRepo"}))
    return false;
  if (!fault.empty()) return !fault_is_lasting;
  return is_any_status(status, {408, 429, 500, 502, 503, 504});
}

std::string Response::outcome() const {
  return fault.empty() ? fmt::format("HTTP {}", status) : fault;
}

u64 Response::wait_asked() const {
  u64 seconds = retry_after;
  for (const std::string_view limit : split(header("ratelimit"), ',')) {
    if (parameter(limit, "r") == "0")
      seconds = std::max(seconds, parse_count(parameter(limit, "t")).value_or(0));
  }
  return seconds;
}

std::optional<std::string> Response::next_page() const {
  // A URL may have commas and semicolons in it, but no angle brackets.
  const std::vector<std::string_view> pieces = split(header("link"), '<');
  for (const std::string_view link : std::span(pieces).subspan(1)) {
    const size_t end = link.find('>');
    if (end == std::string_view::npos) continue;
    const std::string relations = lowercase(parameter(link.substr(end), "rel"));
    if (is_among("next", split(relations, ' '))) return std::string(link.substr(0, end));
  }
  return std::nullopt;
}

std::optional<ContentRange> parse_content_range(std::string_view text) {
  constexpr std::string_view unit = "bytes ";
  const size_t dash = text.find('-');
  const size_t slash = text.find('/');
  if (!lowercase(text).starts_with(unit) || slash == std::string_view::npos || dash > slash)
    return std::nullopt;
  const auto first = parse_count(text.substr(unit.size(), dash - unit.size()));
  const auto last = parse_count(text.substr(dash + 1, slash - dash - 1));
  const auto total = parse_count(text.substr(slash + 1));
  if (!first || !last || !total || *first > *last || *last >= *total) return std::nullopt;
  return ContentRange{*first, *last, *total};
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

}  // namespace unquant::remote
