// The names of the hidden folders that a conversion keeps in DEST while it works:
//
//   [.FILE].unquant-FINGERPRINT                 being filled
//   [.FILE].unquant-FINGERPRINT.ATTEMPT.STAGE   being published or removed
//
// On a mount no folder is renamed, so the stage is told by the names inside. destination/marker.h
// explains them. Each starts with a round, and the last round may have ended:
//
//   rROUND.finished, rROUND.abandoned
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/integers.h"

namespace unquant {

inline constexpr size_t fingerprint_digits = 16;

struct WorkName {
  enum class Stage : u8 { filling, clearing, publishing, discarded };

  std::string file;  ///< DEST's name if it is a single file, so that neighbours do not collide.
  std::string fingerprint;
  std::string attempt{};  ///< Never used twice, so a name that has gone does not come back.
  Stage stage = Stage::filling;

  std::string text() const;
  bool is_publication() const { return stage == Stage::clearing || stage == Stage::publishing; }
  bool operator==(const WorkName&) const = default;
};

std::optional<WorkName> parse_work_name(std::string_view name);

inline bool is_work_folder_name(std::string_view name) { return parse_work_name(name).has_value(); }

struct Round {
  u64 number = 0;
  bool ended = false;  ///< What it has left in the work folder means nothing any more.
};

/// The round of a name in a work folder, and whether that name ends it.
std::optional<Round> round_of(std::string_view name);

/// The highest round among the names in a work folder.
Round last_round(std::span<const std::string> names);

}  // namespace unquant
