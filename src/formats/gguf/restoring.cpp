#include "formats/gguf/original.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cstring>

#include "architecture/architecture.h"
#include "architecture/names.h"
#include "architecture/rearranging.h"
#include "formats/gguf/settings.h"
#include "tensor/output_tensor.h"

namespace unquant::gguf {
namespace {

bool has_llama_cpp_name(const StoredTensor* tensor) {
  return tensor->name == gguf_embedding || contains("." + tensor->name + ".", ".blk.");
}

std::optional<RuleMatch> match_name(const GgufLayout& layout, std::string_view name) {
  const auto layer = split_at_number(name);
  if (!layer || layer->before != "blk") return match_rule(layout.outer, name, {});
  return match_rule(layout.in_layers, layer->after, fmt::format("model.layers.{}.", layer->number));
}

class GgufModel {
 public:
  GgufModel(Recognition& found, const WeightSet& weights)
      : found_(found), weights_(weights), settings_(weights) {}

  /// Returns what is wrong. Unless all of that is allowed, it has changed nothing.
  std::vector<Finding> restore(const Policy& policy) {
    const std::string& name = weights_.keys.architecture;
    const GgufLayout* known = find_layout(weights_);
    if (!weights_.has_original) {
      if (std::ranges::none_of(weights_.tensors, has_llama_cpp_name)) return {};
      return foreign(
          fmt::format("it has llama.cpp's tensor names, which transformers does not "
                      "load; {}",
                      known ? "pass --like ORIGINAL, the folder or hf:// name of the "
                              "model that it was made from"
                            : unknown_architecture()));
    }
    if (!known) return foreign(unknown_architecture());
    // Selection goes by the restored names, and could not leave out a weight that has none.
    if (!found_.refused.empty()) {
      for (Finding& finding : found_.findings) finding.location.tensor.clear();
      return {};
    }

    std::vector<RuleMatch> matches;
    std::vector<std::string> strangers;
    for (const OutputTensor& tensor : found_.tensors) {
      if (auto match = match_name(*known, tensor.name)) {
        matches.push_back(std::move(*match));
      } else {
        strangers.push_back(quote(tensor.name));
      }
    }
    if (!strangers.empty()) {
      return foreign(fmt::format("--like knows no place in a {} model for {}", quote(name),
                                 first_few(strangers)));
    }
    std::vector<Finding> faults = settings_.find_mismatches(*known);
    if (faults.empty() || (policy.allows(Code::like_mismatch) && !faults.front().firm))
      replace_tensors(matches);
    return faults;
  }

 private:
  void replace_tensors(const std::vector<RuleMatch>& matches) {
    Rearranger rearranger([&](Rule::Edit of) { return settings_.heads(of); });
    for (size_t i = 0; i < matches.size() && rearranger.faults.empty(); ++i)
      rearranger.add(found_.tensors[i], matches[i]);
    rearranger.finish();
    if (!rearranger.faults.empty()) throw Error(rearranger.faults.front().finding);
    found_.tensors = std::move(rearranger.tensors);
    std::ranges::copy(rearranger.dropped, std::back_inserter(found_.dropped));
  }

  std::string unknown_architecture() const {
    std::set<std::string_view> names;
    for (const Architecture& each : architectures()) {
      if (each.gguf) names.insert(each.gguf->name);
    }
    const std::string& name = weights_.keys.architecture;
    return fmt::format("its architecture is {}, and --like knows only {}",
                       name.empty() ? "not stated" : quote(name), fmt::join(names, ", "));
  }

  std::vector<Finding> foreign(const std::string& reason) const {
    return {make_finding(Code::foreign_names, {weights_.shards.front().file->path()},
                         "{}; --allow foreign-names keeps the stored names and rows", reason)};
  }

  Recognition& found_;
  const WeightSet& weights_;
  GgufSettings settings_;
};

}  // namespace

void restore_tensors(Recognition& found, const WeightSet& weights, const Policy& policy) {
  std::vector<Finding> reasons;
  try {
    reasons = GgufModel(found, weights).restore(policy);
  } catch (const Error& error) {
    reasons = {error.finding()};
  }
  std::ranges::move(reasons, std::back_inserter(found.findings));
  std::ranges::move(find_name_clashes(found.tensors), std::back_inserter(found.findings));
}

}  // namespace unquant::gguf
