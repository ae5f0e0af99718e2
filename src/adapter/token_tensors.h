// An adapter's effect on the embedding and the head together: their length, and their tie.
//
// A tied model stores one matrix for both. While adapters are applied it has two, which start
// equal. If they end equal the head is dropped again. Otherwise it is written and the config unties
// them, since adding both changes to the one matrix, as peft does, is not the model that was
// trained.
#pragma once

#include "adapter/base_names.h"

namespace unquant {

class TokenTensors {
 public:
  /// Adds the head of a tied set to `base`.
  TokenTensors(ModelSet& model_set, BaseNames& base);
  TokenTensors(const TokenTensors&) = delete;
  TokenTensors& operator=(const TokenTensors&) = delete;

  /// Whether the tensor has a row for each token.
  bool has(const BaseTensor& tensor) const;

  /// These two are null unless they are tied, so far.
  BaseTensor* embedding() const { return is_tied_ ? embedding_ : nullptr; }
  BaseTensor* head() const { return is_tied_ ? head_ : nullptr; }
  bool head_is_stored() const { return !own_head_; }

  /// From now on they differ, because of `cause`. Throws `Error` if that cannot be written.
  void untie(const StoredTensor& cause, bool head_changed);

  /// Notes that a saved tensor has more rows than the base's.
  void grow(const StoredTensor& saved) { grown_by_ = &saved; }

  /// Throws `Error` if the adapter that made the vocabulary grow left one of its tensors behind.
  void check_lengths();

  /// The new number of tokens, if it has changed.
  std::optional<u64> new_size() const { return new_size_; }
  bool was_untied() const { return was_untied_; }

  /// Adds a head that has parted from the embedding to the set, whose other tensors may then move.
  void finish(ModelLoader& loader);

  void edit_configs(Checkpoint& checkpoint) const;

  ModelSet& set;

 private:
  std::vector<BaseTensor*> members_;
  BaseTensor* embedding_ = nullptr;
  BaseTensor* head_ = nullptr;
  std::optional<OutputTensor> own_head_;
  bool is_tied_ = false;
  bool was_untied_ = false;
  const StoredTensor* grown_by_ = nullptr;
  std::optional<u64> new_size_;
};

}  // namespace unquant
