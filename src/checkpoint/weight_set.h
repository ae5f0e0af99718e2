// The shards that a loader reads together, as one table of tensors.
#pragma once

#include <functional>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/name_table.h"
#include "checkpoint/config.h"
#include "checkpoint/shard.h"
#include "container/index.h"

namespace unquant {

struct WeightSet {
  /// How much of a model's weights a set holds.
  enum class Extent : u8 {
    whole,
    indexed_shard,  ///< One shard, with the others borrowed through their index.
    lone_shard,     ///< One numbered shard, with no way to the others.
    damaged,        ///< Shards or entries are missing, which has been reported.
  };

  Path folder;  ///< Relative to the checkpoint's root.
  std::string stem;
  std::string variant;
  Extent extent = Extent::whole;
  bool stray = false;  ///< Lies beside the checkpoint; loaded only to be validated.

  /// Another model that this one comes with, such as a codec. It is converted along with it.
  bool accessory = false;
  std::string own_name;  ///< The file name or stem of an accessory in the model's own folder.
  Config config;
  std::string index_path;                  ///< Empty unless an index lists the set.
  std::optional<double> total_parameters;  ///< As the index states it.

  const Container* container = &safetensors_container();
  ModelKeys keys;
  bool widens_floats = false;  ///< Copied from `ModelFiles`.
  bool was_in_pieces = false;  ///< Its tensors' whole shapes are only inferred from their pieces.
  bool has_original = false;   ///< --like was given; `config` is its config, unquantized.

  std::vector<Shard> shards;
  std::vector<Shard> borrowed_shards;  ///< Searched for scales, but not part of the set.

  /// The set's own tensors, then those borrowed through its index, then those of --scales-from.
  /// Each group is in order of file and offset.
  std::vector<const StoredTensor*> tensors;
  size_t own_count = 0;
  size_t model_count = 0;                       ///< Own plus index-borrowed tensors.
  NameTable position;                           ///< Maps a name to its place in `tensors`.
  std::unordered_set<std::string> unavailable;  ///< Indexed, but not readable.

  const StoredTensor* find(std::string_view name) const;

  bool is_adapter() const { return stem == "adapter_model"; }
  bool owns(const StoredTensor& tensor) const { return is_among_first(own_count, tensor); }
  bool is_of_model(const StoredTensor& tensor) const { return is_among_first(model_count, tensor); }

  /// The metadata of all shards, merged. Where they differ, the first shard's value wins.
  Metadata metadata() const;

  /// What tells this set from the others: "", "text_encoder", "text_encoder:fp16", "audio_codec".
  std::string label() const;

  /// `name` as reports show it: with the label in front.
  std::string qualified(std::string_view name) const;

 private:
  bool is_among_first(size_t count, const StoredTensor& tensor) const {
    return count == tensors.size() || position.find(tensor.name).value() < count;
  }
};

Finding stale_copy_finding(const StoredTensor& stale, std::string_view chosen_shard);
Finding missing_tensor_finding(const Index& index, const Index::Entry& entry);

/// Fills the table of `set` from its shards, which are those of `index` if there is one.
void gather_tensors(WeightSet& set, const Index* index, const Path& folder, Findings& findings);

/// Adds the tensors of `shard` whose names are still free and that `wanted` accepts.
void borrow_tensors(WeightSet& set, Shard shard,
                    const std::function<bool(const StoredTensor&)>& wanted);

}  // namespace unquant
