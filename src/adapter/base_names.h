// Finding the base's tensor that an adapter means.
//
// An adapter names tensors as the model in memory had them. The names in the files may differ,
// since a model's class wraps, renames and rearranges what it loads.
#pragma once

#include <unordered_map>

#include "model/model.h"

namespace unquant {

struct BaseTensor {
  enum class Fate : u8 {
    written,
    unselected,
    tied,  ///< It is not stored, since it is tied to a tensor that is.
  };

  std::string name;
  ModelSet* set;
  OutputTensor* tensor;  ///< Null for a weight that cannot be decoded, and is not selected.
  Fate fate;
  std::optional<Schema::Place> place{};

  /// What the loader makes of it, unless it only becomes a part of that. Null if unknown.
  const WantedTensor* wanted() const {
    return place && !place->converter ? &set->schema->tensors[place->tensor] : nullptr;
  }
};

/// A tensor that the loader makes by rearranging stored ones.
struct Rearranged {
  const Schema* schema;
  const WantedTensor* wanted;
  const RenamingRule* converter;
  std::vector<BaseTensor*> sources;  ///< In the order in which the loader joins their rows.
};

/// All dense names of a model, selected or not. It points into the model's lists of tensors.
class BaseNames {
 public:
  explicit BaseNames(Model& model);

  BaseTensor& add(BaseTensor tensor);

  /// Finds the tensor that is loaded as `name`, or else one whose name differs only in wrappers
  /// such as `model.`; null if none. Throws `Error` about the adapter tensor `wanted_by` if several
  /// match.
  BaseTensor* find(const std::string& name, const StoredTensor& wanted_by);

  /// Like `find`, but also throws if no tensor matches.
  BaseTensor& require(const std::string& name, const StoredTensor& wanted_by);

  std::optional<Rearranged> find_rearranged(const std::string& name) const;

  std::deque<BaseTensor>& all() { return tensors_; }

 private:
  std::vector<BaseTensor*> loaded_as(const std::string& name) const;
  std::string reason_for_absence(const std::string& name) const;

  std::vector<const ModelSet*> sets_;
  std::deque<BaseTensor> tensors_;
  std::unordered_multimap<std::string, BaseTensor*> by_bare_name_;
  std::unordered_map<const WantedTensor*, std::vector<BaseTensor*>> by_place_;
};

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
