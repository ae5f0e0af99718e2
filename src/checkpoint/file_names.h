// What the name of a file in a checkpoint says about it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/integers.h"

namespace unquant {

// The names of the hidden folders that a conversion keeps in DEST while it works:
//
//   [.FILE].unquant-FINGERPRINT                 being filled
//   [.FILE].unquant-FINGERPRINT.ATTEMPT.STAGE   being published or removed
//
// On a mount no folder is renamed, so the names inside give the stage (see
// output/mount_decision.h). Each starts with a round number, and these mark a round's end:
//
//   rROUND.finished, rROUND.abandoned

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
  bool ended = false;  ///< If so, the round's files in the work folder are obsolete.
};

/// The round of a name in a work folder, and whether that name ends it.
std::optional<Round> round_of(std::string_view name);

/// The highest round among the names in a work folder.
Round last_round(std::span<const std::string> names);

inline constexpr std::string_view shard_extension = ".safetensors";
inline constexpr std::string_view adapter_config_name = "adapter_config.json";

/// Whether it ends in `.safetensors` or `.sft`, in any case.
bool has_shard_extension(std::string_view name);

/// STEM[.VARIANT][-NUMBER-of-COUNT].safetensors, or the index of such files.
struct WeightsName {
  std::string stem;
  std::string variant;
  bool is_index = false;
  u64 number = 0;
  u64 count = 0;  ///< 0 unless this is a numbered shard.
  size_t number_position = 0;
  size_t number_digits = 0;
};

/// Nothing unless `name` is that of a shard or a shard index.
std::optional<WeightsName> parse_weights_name(std::string_view name);

/// The same, or else for `STEM.bin`, its shards and its index: their names as safetensors.
std::optional<WeightsName> parse_any_weights_name(std::string_view name);

bool is_standard_stem(std::string_view stem);

/// The name of shard `number` (from 1) of `count`.
std::string shard_name(std::string_view stem, std::string_view variant, u64 number, u64 count);
std::string index_name(std::string_view stem, std::string_view variant);

/// A file that `torch.save` may have written.
bool is_torch_file(std::string_view name);

/// Weights in a format other than safetensors.
bool is_foreign_weights(std::string_view name);

/// Tensors that are no part of a model, such as an optimizer's or calibration data.
bool is_training_state(std::string_view name);

/// Logs, data and snapshots of a run. They can be large, keep changing, and hold secrets.
bool is_training_record(std::string_view name, bool is_folder);

/// Whether a file is named as keys and access tokens are. No loader reads one.
bool may_hold_secret(std::string_view name);

/// "a.json" for "a.json.part" and the like.
std::optional<std::string_view> unfinished_download_of(std::string_view name);

/// A small PyTorch file that a model loads beside its weights, such as a table of speakers.
bool is_small_asset(std::string_view name, u64 bytes);

/// An index of shards in a format other than safetensors.
bool is_foreign_index(std::string_view name);

/// A model config, which conversion edits.
bool is_config_file(std::string_view name);

/// For a file of default weights in PyTorch's format, the stem that they would have as safetensors.
std::optional<std::string> safetensors_stem_of(std::string_view name);

/// A file that makes its folder's subfolders the components of one model.
bool is_pipeline_file(std::string_view name);

}  // namespace unquant
