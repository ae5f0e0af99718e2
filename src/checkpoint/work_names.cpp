#include "checkpoint/work_names.h"

#include <algorithm>
#include <array>

#include "core/text.h"

namespace unquant {
namespace {

constexpr std::string_view work_mark = ".unquant-";

// In the order of `WorkName::Stage`.
constexpr std::array<std::string_view, 4> stage_suffixes{"", ".clearing", ".publishing",
                                                         ".discarded"};

std::string after_dot(const std::string& text) { return text.empty() ? text : "." + text; }

}  // namespace

std::string WorkName::text() const {
  return after_dot(file)
      .append(work_mark)
      .append(fingerprint)
      .append(after_dot(attempt))
      .append(stage_suffixes[static_cast<size_t>(stage)]);
}

std::optional<WorkName> parse_work_name(std::string_view name) {
  const size_t mark = name.rfind(work_mark);
  if (!name.starts_with('.') || mark == std::string_view::npos) return std::nullopt;
  WorkName parsed;
  if (mark > 0) parsed.file = name.substr(1, mark - 1);
  std::string_view rest = name.substr(mark + work_mark.size());
  parsed.fingerprint = rest.substr(0, rest.find_first_not_of("0123456789abcdef"));
  rest.remove_prefix(parsed.fingerprint.size());
  for (size_t stage = 1; stage < stage_suffixes.size(); ++stage) {
    if (!rest.ends_with(stage_suffixes[stage])) continue;
    parsed.stage = static_cast<WorkName::Stage>(stage);
    rest.remove_suffix(stage_suffixes[stage].size());
    parsed.attempt = rest.substr(std::min<size_t>(rest.size(), 1));
    break;
  }
  if (parsed.fingerprint.size() != fingerprint_digits || parsed.text() != name) return std::nullopt;
  return parsed;
}

std::optional<Round> round_of(std::string_view name) {
  const size_t dot = name.find('.');
  if (!name.starts_with('r') || dot == std::string_view::npos) return std::nullopt;
  const auto number = parse_count(name.substr(1, dot - 1));
  if (!number) return std::nullopt;
  return Round{*number, is_one_of(name.substr(dot + 1), {"finished", "abandoned"})};
}

Round last_round(std::span<const std::string> names) {
  Round last;
  for (const std::string& name : names) {
    const Round round = round_of(name).value_or(Round{});
    if (std::pair(round.number, round.ended) > std::pair(last.number, last.ended)) last = round;
  }
  return last;
}

}  // namespace unquant
