// Making a model's tensors out of those that another program has stored in their place. Whatever
// cut, joined, stacked or transposed them, this only edits lists of segments: no value is read.
#pragma once

#include <functional>
#include <map>

#include "architecture/architecture.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// Puts tensors together from halves, and from a matrix for each expert.
class Joiner {
 public:
  enum class Join : u8 {
    none,
    rows,               ///< The second half lies below the first.
    columns,            ///< It lies to the right.
    alternate_columns,  ///< Their columns take turns.
    heads,  ///< Both are stacks, whose matrices take turns to give the rows of one matrix.
  };

  struct Place {
    std::string name;  ///< Of the whole.
    Join join = Join::none;
    size_t half = 0;
    std::optional<u64> expert{};  ///< Set if the whole is a stack.
  };

  void add(OutputTensor part, const Place& place);

  /// Takes out a whole. All of its parts must be there, and fit each other.
  OutputTensor take(const std::string& name);

 private:
  struct Layer {
    Join join = Join::none;
    std::array<std::optional<OutputTensor>, 2> halves;
  };

  static OutputTensor joined(Layer layer);

  std::map<std::string, std::map<std::optional<u64>, Layer>> wholes_;  // By name, then expert.
};

/// A stored name, as a rule knows it.
struct RuleMatch {
  const Rule* rule;
  std::string name;  ///< The original's, without `.weight` or `.bias`.
  bool bias;
  const Rule* other_half = nullptr;
};

/// Nothing unless `name` is a rule's weight or bias. `prefix` goes before the original's name.
std::optional<RuleMatch> match_rule(const Rules& rules, std::string_view name,
                                    std::string_view prefix);

/// Undoes rules. A tensor that does not fit its rule stays as it is stored, with a fault.
class Rearranger {
 public:
  /// Gives the number of heads for `query_pairs` or `key_pairs`; 0 if it is not known.
  using HeadCounter = std::function<u64(Rule::Edit)>;

  struct Fault {
    Finding finding;
    const StoredTensor* codes;
    std::string missing;  ///< The stored name of its other half, if that is the fault.
  };

  explicit Rearranger(HeadCounter count_heads = {}) : count_heads_(std::move(count_heads)) {}

  void add(const OutputTensor& tensor, const RuleMatch& match);
  /// After the last `add`.
  void finish();

  std::vector<OutputTensor> tensors;  ///< Each where its last part came.
  std::vector<const StoredTensor*> dropped;
  std::vector<Fault> faults;

 private:
  void apply(const OutputTensor& tensor, const RuleMatch& match);
  void add_each_expert(const OutputTensor& stack, const std::vector<std::string>& patterns,
                       bool bias);
  void add_half(const OutputTensor& stored, const RuleMatch& match, OutputTensor half,
                const Joiner::Place& place);
  void count_pieces(const OutputTensor& stack, u64 count);

  struct Half {
    OutputTensor stored;
    OutputTensor tensor;
    Joiner::Place place;
    std::string other_name;
  };

  HeadCounter count_heads_;
  std::map<std::string, Half> waiting_;  // By the name of the whole, until the other half comes.
  u64 pieces_ = 0;
};

/// Reports tensors that have come to share a name.
std::vector<Finding> find_name_clashes(std::span<const OutputTensor> tensors);

}  // namespace unquant
