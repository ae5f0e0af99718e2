// Making a model's tensors out of those that another program has stored in their place. Whatever
// cut, joined, stacked or transposed them, this only edits lists of segments: no value is read.
#pragma once

#include <array>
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
    matrix_rows,        ///< Both are stacks, and each matrix of the second lies below the first's.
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

/// What some rules must know of a model. A number that is not known is 0.
struct HeadCounts {
  u64 queries = 0;
  u64 keys = 0;
  // Of linear attention.
  u64 linear_values = 0;
  u64 linear_keys = 0;
  u64 linear_key_size = 0;
};

/// The queries, keys and values of a weight or bias that has them one below the other.
std::array<OutputTensor, 3> cut_attention(const OutputTensor& fused, u64 query_heads,
                                          u64 key_heads);

/// Undoes rules. A tensor that does not fit its rule stays as it is stored, with a fault.
class Rearranger {
 public:
  struct Fault {
    Finding finding;
    const StoredTensor* codes;
    std::string missing;  ///< The stored name of its other half, if that is the fault.
  };

  explicit Rearranger(HeadCounts heads = {}) : heads_(heads) {}

  void add(const OutputTensor& tensor, const RuleMatch& match);
  /// Call it after the last `add`. It reports the halves that still lack their other half.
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
  OutputTensor regroup_rows(const OutputTensor& tensor, bool has_keys) const;
  OutputTensor regroup_columns(const OutputTensor& tensor);
  void count_pieces(const OutputTensor& stack, u64 count);

  struct Half {
    OutputTensor stored;
    OutputTensor tensor;
    Joiner::Place place;
    std::string other_name;
  };

  HeadCounts heads_;
  std::map<std::string, Half> waiting_;  // By the name of the whole, until the other half comes.
  u64 pieces_ = 0;
};

/// Reports tensors that have come to share a name.
std::vector<Finding> find_name_clashes(std::span<const OutputTensor> tensors);

}  // namespace unquant
