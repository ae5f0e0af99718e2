// A PEFT LoRA adapter's files, and its tensors sorted by what they are for.
//
// After the prefix `base_model.model.`, for a module M:
//
//   M.lora_A.weight [r, in...], M.lora_B.weight [out, r, 1...]   M.weight gains s * B·A
//   M.lora_embedding_A [r, tokens], M.lora_embedding_B [width, r]   it gains s * (B·A)ᵀ
//   M.lora_magnitude_vector [out]                                DoRA's norms
//   M.lora_B.bias [out]                                          M.bias gains s times this
//   M.token_adapter.trainable_tokens_delta [n, width]            replaces n rows of M.weight
//   M.original_module.*, and the state of VeLoRA and MonteCLoRA    of no use
//   all else                                                     replaces a tensor of the base
//
// peft defines them in tuners/lora/layer.py and utils/save_and_load.py.
#pragma once

#include <map>
#include <vector>

#include "adapter/settings.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"

namespace unquant {

/// An adapter's folder may hold other trained files, such as a tokenizer. Each of them either
/// reaches the output or stops the run.
struct TrainedChanges {
  std::vector<Path> replaced_folders;    ///< Modules of the base that have been trained whole.
  std::optional<u64> grown_token_count;  ///< The new tokenizer's size, if it has grown.
};

inline constexpr std::string_view peft_prefix = "base_model.model.";

/// Throws `Error` with a message that starts with the name of an adapter's tensor.
template <class... Args>
[[noreturn]] void refuse_tensor(const StoredTensor& tensor, fmt::format_string<Args...> reason,
                                Args&&... args) {
  fail(Code::bad_adapter, tensor.location(), "{} {}", quote(tensor.name),
       fmt::format(reason, std::forward<Args>(args)...));
}

/// The adapter's tensors for one module of the base. Any of them may be null.
struct LoraModule {
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;
  const StoredTensor* embedding_a = nullptr;
  const StoredTensor* embedding_b = nullptr;
  const StoredTensor* magnitude = nullptr;
  const StoredTensor* bias = nullptr;

  // Only in a file of image_lora.h, which states each module's rank and scale itself.
  const StoredTensor* alpha = nullptr;
  std::optional<AdapterSettings::Layer> layer;
};

/// The ending by which a tensor's name tells which of a module's tensors it is.
struct LoraSuffix {
  std::string_view text;
  const StoredTensor* LoraModule::*place;

  /// Puts `tensor` in its place. Throws `Error` if the module has one there already.
  void fill(LoraModule& module, const StoredTensor& tensor) const;
};

struct SavedTensor {
  std::string name;  ///< Without peft's prefix and wrappers.
  const StoredTensor* stored;
  bool is_base_layer;  ///< The frozen weight under a LoRA; it replaces both of a tied pair.
};

struct AdapterChoice {
  Path path;            ///< A folder, or the weights file.
  double strength = 1;  ///< Multiplies every low-rank update.
};

struct Adapter {
  Path path;  ///< As the user gave it.
  AdapterSettings settings;
  Shard weights;
  std::map<std::string, LoraModule> modules{};
  std::vector<SavedTensor> saved{};
  std::map<std::string, const StoredTensor*> token_rows{};  ///< By module.
  std::vector<const StoredTensor*> used{};  ///< All tensors but those only for training.
  TrainedChanges files{};

  /// A hash of the config and the values, which alone tell two saves of one training run apart.
  u64 checksum = 0;
  double strength = 1;
};

/// The adapter's files become inputs of `base`, and those that were trained take the place of the
/// base's. Reports any faults, and then returns nothing.
std::optional<Adapter> open_adapter(const AdapterChoice& choice, Checkpoint& base,
                                    Findings& findings);

}  // namespace unquant
