// Where each low-rank pair of an adapter belongs in the base, and whether it fits there.
#pragma once

#include <unordered_map>

#include "adapter/adapter.h"
#include "model/model.h"

namespace unquant {

// An adapter names the base's tensors as they were called in training. The names in the files may
// differ, since a model's class wraps and renames what it loads.

struct BaseTensor {
  enum class Fate : u8 {
    written,
    unselected,
    tied,  ///< A head that is not stored, since it is tied to the embedding.
  };

  std::string name;
  ModelSet* set;
  OutputTensor* tensor;  ///< Null for a weight that cannot be decoded, and is not selected.
  Fate fate;
};

/// All dense names of a model, selected or not. It points into the model's lists of tensors.
class BaseNames {
 public:
  explicit BaseNames(Model& model);

  void add(BaseTensor tensor);

  /// Finds the tensor called `name`, or else one that differs only in wrappers such as `model.`;
  /// null if none. Throws `Error` about the adapter tensor `wanted_by` if several match.
  BaseTensor* find(const std::string& name, const StoredTensor& wanted_by);

  /// Like `find`, but also throws if no tensor matches.
  BaseTensor& require(const std::string& name, const StoredTensor& wanted_by);

  std::deque<BaseTensor>& all() { return tensors_; }

 private:
  std::deque<BaseTensor> tensors_;
  std::unordered_multimap<std::string, BaseTensor*> by_bare_name_;
  bool is_one_shard_ = false;
};

struct PlacedUpdate {
  BaseTensor* target;
  Update update;  ///< Meaningless if `target->tensor` is null.
};

/// Reports every module that cannot be placed, and leaves it out.
std::vector<PlacedUpdate> place_modules(const Adapter& adapter, BaseNames& base,
                                        Findings& findings);

/// Runs `step`, and reports the fault that it throws, so that the next step can report its own.
void reporting_faults(Findings& findings, const auto& step) {
  try {
    step();
  } catch (const Error& error) {
    if (error.finding().code != Code::bad_adapter) throw;
    findings.add(error.finding());
  }
}

}  // namespace unquant
