// An adapter's effect on the tensors that have a row for each token: their length, and their tie.
//
// A tied model stores one matrix for its embedding and its head. While adapters are applied it has
// one for each, and those start equal. If they end equal the copies are dropped again. Otherwise
// they are written and the config unties them, since adding all changes to the one matrix, as peft
// does, is not the model that was trained.
#pragma once

#include "adapter/base_names.h"

namespace unquant {

class TokenTensors {
 public:
  /// Tensors that loaders make one. The first is stored.
  using Tie = std::vector<BaseTensor*>;

  /// Adds to `base` the tied tensors that the set does not store.
  TokenTensors(ModelSet& model_set, BaseNames& base, SideFiles& files);
  TokenTensors(const TokenTensors&) = delete;
  TokenTensors& operator=(const TokenTensors&) = delete;

  /// Whether the tensor has a row for each token.
  bool has(const BaseTensor& tensor) const;

  /// The embedding of the model's input; null if there is not just one.
  BaseTensor* embedding() const { return embedding_; }

  /// Empty once they are untied.
  std::span<const Tie> ties() const { return was_untied_ ? std::span<const Tie>() : ties_; }

  /// Parts all ties because of `cause`. Throws `Error` if no loader is known to read the copies.
  void untie(const StoredTensor& cause);

  /// Whether the tokenizer is known to give no id past so many rows, or there is none. Many
  /// vocabularies are padded, and resizing one to its tokenizer makes it shorter.
  bool tokenizer_fits(u64 rows) const;

  /// The embedding's row count, if this is the main set, which the top folder's tokenizer serves.
  std::optional<u64> rows() const;

  /// Notes that a saved tensor has another number of rows than the base's.
  void resize(const StoredTensor& saved) { resized_by_ = &saved; }

  /// Throws `Error` if the adapter that resized the vocabulary left one of its tensors behind.
  void check_lengths();

  /// The new number of tokens, if it has changed.
  std::optional<u64> new_size() const { return new_size_; }
  bool was_untied() const { return was_untied_; }

  /// Adds untied copies to the set, which may invalidate pointers to the set's other tensors.
  void finish(ModelLoader& loader);

  void edit_configs() const;

  ModelSet& set;

 private:
  bool follow_schema(BaseNames& base);
  void follow_names(BaseNames& base);
  BaseTensor& add_copy(const BaseTensor& original, std::string name,
                       std::optional<Schema::Place> place, BaseNames& base);
  bool can_be_untied() const;
  void resize_logits_bias();

  SideFiles& files_;
  std::vector<BaseTensor*> members_;
  BaseTensor* embedding_ = nullptr;
  std::vector<Tie> ties_;
  std::deque<OutputTensor> copies_;
  bool is_guessed_ = false;
  bool was_untied_ = false;
  const StoredTensor* resized_by_ = nullptr;
  std::optional<u64> new_size_;
};

}  // namespace unquant
