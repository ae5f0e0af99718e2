// Opening a checkpoint: turning a path on the command line into sets of checked tensors.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "checkpoint/side_files.h"
#include "checkpoint/weight_set.h"

namespace unquant {

struct SourceOptions {
  IoMethod io = IoMethod::automatic;
  std::shared_ptr<const Store> store;  ///< Null for the local file system.
  QuantizerFiles quantizer_files;
  u64 threads = 1;
  std::optional<Path> config;  ///< Replaces the config files beside the weights.
  bool no_config = false;
  std::vector<Path> scales_from;
  std::optional<std::string> state_dict;
  /// Beside safetensors, a component that `torch.save` wrote is then a side file, and is not read.
  bool copies_torch_components = false;
  std::optional<Path> like;         ///< The checkpoint whose layout the source takes.
  std::optional<Path> destination;  ///< Not part of the source, even if it lies inside.
};

struct Checkpoint {
  std::shared_ptr<const Store> store;
  Path root;  ///< The folder of the source, or with --like that of the original.
  std::optional<Path> destination;  ///< Copied from `SourceOptions`.
  std::deque<WeightSet> sets;
  bool is_folder = false;  ///< As opposed to a file that was chosen by name.
  SideFiles side_files;
  std::vector<Path> left_behind;  ///< Relative to the root.
  std::vector<Path> inputs;       ///< Every file of the source, used or not.

  /// The config that goes with a single-file source. It is copied unless DEST already has one.
  std::optional<Path> optional_config;

  /// Whether DEST is a file beside the shards that, with no index, could be taken for one.
  bool destination_among_shards = false;

  /// Every file of weights that is read, also those that only lend scales.
  std::vector<const Shard*> shards() const;

  void check_unchanged() const;
};

/// `source` is a file of any container, an index or a folder.
/// Reports all that is wrong to `findings`.
Checkpoint open_checkpoint(const Path& source, const SourceOptions& options, Findings& findings);

}  // namespace unquant
