#include "validate/reference.h"

#include <algorithm>

#include "model/pairing.h"

namespace unquant {
namespace {

/// Tied heads are saved by some writers and left out by others.
bool is_optional_head(const OutputTensor& tensor, const ModelSet* lacking) {
  return lacking && is_head_name(tensor.name) &&
         lacking->weights->config.model_setting("tie_word_embeddings").boolean() != false;
}

bool is_adapter(const Model& model) {
  return std::ranges::all_of(
      model.sets, [](const ModelSet& set) { return set.weights->stem == "adapter_model"; });
}

}  // namespace

std::unique_ptr<Model> open_reference(const Path& path, ModelLoader& loader, Findings& findings) {
  Findings own({.purpose = Policy::Purpose::compare, .allowed = findings.policy().allowed});
  auto reference = loader.load_reference(path, own);
  for (const Finding& finding : own.all()) {
    if (finding.severity == Severity::error) findings.add(finding);
  }
  return reference;
}

void check_against(const Model& model, const Model& reference, Findings& findings) {
  if (is_adapter(model) && !is_adapter(reference)) {
    const std::string adapter = model.checkpoint.root.string();
    findings.add(Code::one_sided, {adapter},
                 "this is an adapter, so it shares no tensor with a base; to see whether it fits, "
                 "run: unquant convert {} DEST --adapter {} --dry-run",
                 shell_word(reference.checkpoint.root.string()), shell_word(adapter));
    return;
  }
  for (const auto& [name, ours, theirs, lacking] : pair_tensors(model, reference)) {
    if (ours && theirs) {
      if (ours->shape == theirs->shape) continue;
      findings.add(Code::shape_differs, {ours->location().file, name},
                   "{} is {}, but {} in the reference; check for a transpose or padding",
                   quote(name), shape_text(ours->shape), shape_text(theirs->shape));
    } else if (ours && !is_optional_head(*ours, lacking)) {
      findings.add(Code::one_sided, {ours->location().file, name},
                   "{} is not in the reference; remove it, or --exclude it if that is expected",
                   quote(name));
    } else if (theirs && !is_optional_head(*theirs, lacking)) {
      findings.add(Code::one_sided, {model.checkpoint.root.string(), name},
                   "{} is only in the reference; restore it, or --exclude it if that is expected",
                   quote(name));
    }
  }
}

}  // namespace unquant
