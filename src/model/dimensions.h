// The sizes that a model's config states, and the tensors that hold its vocabulary.
#pragma once

#include <functional>

#include "base/json.h"
#include "base/text.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// What a model's config says of its sizes, in the words that most architectures share.
class Dimensions {
 public:
  /// A positive integer, and the key that holds it.
  struct Count {
    std::string_view key;
    u64 value;
  };
  using Counts = std::vector<Count>;
  using KeyTest = std::function<bool(std::string_view)>;

  explicit Dimensions(const Json& config);

  const Json& top;
  const Json& text;  ///< `text_config`, or else the top.

  static Counts counts_in(const Json& level, Words keys);
  Counts counts_anywhere(const KeyTest& test) const;

  bool has_anywhere(const KeyTest& test) const;

  /// The members of all levels, except those that describe the quantization.
  std::span<const Json::Member* const> members() const { return members_; }

  bool flag(std::string_view key) const { return top[key].otherwise(text[key]).boolean() == true; }
  Counts widths() const;

  /// Whether layers that predict further tokens follow those that the config counts.
  bool predicts_ahead() const;

  /// Empty if layers differ in their experts, so that no one number holds.
  Counts expert_counts() const;

  /// The expert counts of the text model alone, if it states any.
  Counts text_expert_counts() const;

 private:
  void gather(const Json& level);

  std::vector<const Json::Member*> members_;
};

bool counts_experts(std::string_view key);
bool has_value(const Dimensions::Counts& counts, u64 value);

/// Formats counts for a message: "num_layers is 3 and n_layer is 4".
std::string counts_text(const Dimensions::Counts& counts);

/// Whether a model of this class generates text, and so has a head.
bool generates_text(std::string_view class_name);

/// Whether a name belongs to a tower or a draft head, which has sizes of its own.
bool is_side_name(std::string_view name);

/// The tensors whose rows are a model's vocabulary.
struct Embeddings {
  std::vector<OutputTensor> inputs;
  std::vector<OutputTensor> heads;

  bool are_tied = false;  ///< There is one of each, and loaders tie them.
};

/// Goes by names, for a model whose class is unknown.
Embeddings guess_embeddings(std::span<const OutputTensor> tensors, const Dimensions& dimensions);

bool is_head_name(std::string_view name);

/// Checks the embeddings and heads against the vocabulary size and width that the config states.
void check_embeddings(const Embeddings& embeddings, const Dimensions& dimensions,
                      std::vector<Finding>& findings);

}  // namespace unquant
