// Whether a model's tensors are those that its schema wants.
#pragma once

#include "base/finding.h"
#include "model/dimensions.h"
#include "schema/schema.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// How much of a model its schema could judge.
struct Coverage {
  std::string_view library;
  std::string class_name;
  u64 judged = 0;    ///< Tensors whose names and shapes were checked,
  u64 named = 0;     ///< those of which only the name was, since the shape is not known in full,
  u64 unplaced = 0;  ///< and those that the class does not load, or has in an unknown part.
};

class Conformance {
 public:
  /// Both arguments must outlive it.
  Conformance(const Schema& schema, std::span<const OutputTensor> tensors);

  /// Counts a tensor as present that is not stored, since the loader's default equals it.
  void excuse(std::string_view name);

  /// A pipeline's component, or a model that computes embeddings, may lack its class's head.
  std::vector<Finding> findings(const Json& config, bool may_lack_head) const;

  Coverage coverage() const;
  Embeddings embeddings() const;

  /// Whether the schema has a place for some stored tensor whose name starts so.
  bool covers(std::string_view start) const;

  bool is_complete() const { return schema_.is_complete; }

 private:
  /// The stored tensors that the loader makes one of the model's from.
  struct Filling {
    const RenamingRule* converter = nullptr;
    std::vector<std::vector<const OutputTensor*>> sources;
  };
  class Report;

  void add(const OutputTensor& tensor, const Schema::Place& place);

  const Schema& schema_;
  std::vector<Filling> fillings_;  // Parallel to the schema's tensors.
  std::vector<bool> is_present_;
  std::vector<const OutputTensor*> unplaced_;
};

}  // namespace unquant
