// Which tensors the output has, and what each is made from. Nothing here reads a weight.
#pragma once

#include <deque>
#include <map>

#include "output/builder.h"
#include "tensor/encoding.h"

namespace unquant::encode {

/// One set of the output. One of its two sides may be null.
struct SetContents {
  const ModelSet* dense = nullptr;
  const ModelSet* reference = nullptr;
  ViewList views{};
  std::vector<u64> bundles{};  ///< As `PlanBuilder::add_set` takes them.

  Stem stem() const;
  Metadata metadata() const;
};

struct ContentsSummary {
  std::map<std::string, TensorCount> encoded;  ///< By format.
  TensorCount dense;
  TensorCount copied;  ///< From REF.
  u64 input_bytes = 0;
};

struct Contents {
  std::vector<SetContents> sets;
  std::deque<Encoding> weights;
  std::deque<OutputTensor> stored;  ///< REF's tensors, as the views of `sets` point at them.

  /// For each of `weights`, the set of REF that it is in.
  std::vector<const WeightSet*> weight_sets;
  /// The weights whose global scales may move, by their parent module.
  std::map<std::string, std::vector<Encoding*>> siblings;
  ContentsSummary summary;

  std::vector<const OutputTensor*> copied_weights;  ///< Those of REF that DENSE lacks.
  /// One of the scales of activations that are copied, if any is.
  const StoredTensor* calibrated = nullptr;
};

inline void count_tensor(TensorCount& tally, u64 bytes) {
  ++tally.tensors;
  tally.bytes += bytes;
}

/// Reports a mismatch between DENSE and REF, which is only a warning if --allow names it.
template <class... Args>
void note_mismatch(Findings& findings, Code code, const OutputTensor& tensor,
                   fmt::format_string<Args...> message, Args&&... args) {
  findings.add(make_finding(code, tensor.location(), message, std::forward<Args>(args)...),
               findings.policy().allowed.contains(code) ? Severity::warning : Severity::error);
}

/// The set that is no accessory. Throws `Error` unless there is just one.
const ModelSet& main_set_of(const Model& model);

/// The type in which a tensor's values are compared with those that REF stores as `stored`. What an
/// adapter has changed is read in F32, so that it is rounded only once.
DType reading_type(const OutputTensor& tensor, DType stored);

/// Whether encoding the weight writes this one of its stored tensors.
bool gets_new_bytes(const Encoding& weight, const StoredTensor& part);

/// Pairs the sets of the two models, and gives them no views yet.
std::vector<SetContents> pair_sets(const Model& dense, const Model& reference);

/// Pairs the tensors by dense name. What is refused is reported, and left out. `untied` says that
/// an adapter has given DENSE a head of its own.
Contents match_tensors(const Model& dense, const Model& reference, ScaleMode mode, bool untied,
                       Findings& findings);

}  // namespace unquant::encode
