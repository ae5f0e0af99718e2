// A PEFT LoRA adapter's files, and its tensors sorted by what they are for.
//
// After the prefix `base_model.model.`, for a module M:
//
//   M.lora_A.weight [r, in...], M.lora_B.weight [out, r, 1...]   M.weight gains s * B·A
//   M.lora_embedding_A [r, tokens], M.lora_embedding_B [width, r]   it gains s * (B·A)ᵀ
//   M.lora_magnitude_vector [out]                                DoRA's norms
//   M.lora_B.bias [out]                                          M.bias gains s times this
//   M.original_module.*, and the state of VeLoRA and MonteCLoRA    of no use
//   all else                                                     replaces a tensor of the base
//
// peft defines them in tuners/lora/layer.py and utils/save_and_load.py.
#pragma once

#include <map>
#include <vector>

#include "adapter/settings.h"
#include "checkpoint/checkpoint.h"

namespace unquant {

// What an adapter's folder holds besides the adapter. All of it that was trained reaches the
// output, or stops the run.

struct TrainedChanges {
  std::vector<Path> replaced_folders;    ///< Modules of the base that have been trained whole.
  std::optional<u64> grown_token_count;  ///< Of the new tokenizer, if that is longer than the old.
};

/// Lays the files of `folder`, whose adapter is in `weights`, over the side files of `base`.
/// Reports weights that have no place.
TrainedChanges bring_trained_files(const Path& folder, const Path& weights, Checkpoint& base,
                                   Findings& findings);

/// The tensors of one M. Any may be missing.
struct LoraModule {
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;
  const StoredTensor* embedding_a = nullptr;
  const StoredTensor* embedding_b = nullptr;
  const StoredTensor* magnitude = nullptr;
  const StoredTensor* bias = nullptr;
};

struct SavedTensor {
  std::string name;  ///< Without peft's prefix and wrappers.
  const StoredTensor* stored;
  bool is_base_layer;  ///< What lay under a LoRA in training, so both halves of a tied pair.
};

struct Adapter {
  Path path;  ///< As the user gave it.
  AdapterSettings settings;
  Shard weights;
  std::map<std::string, LoraModule> modules{};
  std::vector<SavedTensor> saved{};
  std::vector<const StoredTensor*> used{};  ///< All but those of no use.
  TrainedChanges files{};

  /// Of its config and values. Two checkpoints of one training run may differ in nothing else.
  u64 checksum = 0;
};

/// `path` is a folder, or the weights file. Its files become inputs of `base`, and those that were
/// trained take the place of the base's. Nothing if there are faults, which are reported.
std::optional<Adapter> open_adapter(const Path& path, Checkpoint& base, Findings& findings);

}  // namespace unquant
