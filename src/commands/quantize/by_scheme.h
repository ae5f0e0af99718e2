// `quantize --scheme`: the plan of `convert`, in which the chosen weights are encoded.
#pragma once

#include "commands/quantize/choice.h"
#include "commands/quantize/contents.h"

namespace unquant::encode {

/// What the views of the plan point to.
struct SchemeContents : Contents {
  std::deque<Constant> parts;
  std::deque<Segment> segments;
  std::vector<DenseMatrix> dense_matrices;
};

/// Throws `Error` unless DEST is of the kind that the scheme writes.
void check_destination_for(const NamedScheme& scheme, const Path& destination);

/// `kept` are the globs of tensors that must stay dense.
Plan plan_by_scheme(const Model& model, const NamedScheme& scheme, bool searches,
                    const std::vector<std::string>& kept, const OutputOptions& options,
                    SchemeContents& contents, Findings& findings);

}  // namespace unquant::encode
