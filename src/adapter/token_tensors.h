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
  TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files);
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

  /// Whether the tokenizer is known to give no id past so many rows. Many vocabularies are padded,
  /// and resizing one to its tokenizer makes it shorter.
  bool tokenizer_fits(u64 rows) const;

  /// Of the embedding that the tokenizer of the model's own folder serves, if this set has that.
  std::optional<u64> rows() const;

  /// Notes that a saved tensor has another number of rows than the base's.
  void resize(const StoredTensor& saved) { resized_by_ = &saved; }

  /// Throws `Error` if the adapter that resized the vocabulary left one of its tensors behind.
  void check_lengths();

  /// The new number of tokens, if it has changed.
  std::optional<u64> new_size() const { return new_size_; }
  bool was_untied() const { return was_untied_; }

  /// Adds a head that has parted from the embedding to the set, whose other tensors may then move.
  void finish(ModelLoader& loader);

  void edit_configs() const;

  ModelSet& set;

 private:
  SideFiles& files_;
  std::vector<BaseTensor*> members_;
  BaseTensor* embedding_ = nullptr;
  BaseTensor* head_ = nullptr;
  std::optional<OutputTensor> own_head_;
  bool is_tied_ = false;
  bool was_untied_ = false;
  const StoredTensor* resized_by_ = nullptr;
  std::optional<u64> new_size_;
};

}  // namespace unquant
