#include "destination/marker.h"

#include <algorithm>
#include <array>

#include "core/text.h"
#include "destination/work_folder.h"

namespace unquant {
namespace {

// In the order of `Marker::Kind`.
constexpr std::array<std::string_view, 9> marker_kinds{
    "probe", "renamed", "placing", "data", "staged", "claim", "closed", "finished", "abandoned"};

}  // namespace

std::string Marker::text() const {
  std::string name = fmt::format("r{}.", round);
  if (concerns_file()) name += fmt::format("{}.{}.", file, turn);
  if (!writer.empty()) name += writer + ".";
  return name.append(marker_kinds[static_cast<size_t>(kind)]).append(tags_text(tags));
}

std::optional<Marker> parse_marker(std::string_view name) {
  const auto round = round_of(name);
  const auto fields = split(name.substr(0, name.find('+')), '.');
  const auto* const kind = std::ranges::find(marker_kinds, fields.back());
  if (!round || kind == marker_kinds.end()) return std::nullopt;

  Marker marker{round->number, static_cast<Marker::Kind>(kind - marker_kinds.begin())};
  if (fields.size() >= 4) {
    marker.file = parse_count(fields[1]).value_or(0);
    marker.turn = parse_count(fields[2]).value_or(0);
  }
  if (fields.size() % 2 == 1) marker.writer = fields[fields.size() - 2];
  marker.tags = tags_in(name);
  if (marker.text() != name) return std::nullopt;
  return marker;
}

}  // namespace unquant
