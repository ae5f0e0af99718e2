#include "model/contradictions.h"

#include <algorithm>
#include <set>

#include "model/layer_checks.h"

namespace unquant {
namespace {

void check_experts_are_whole(std::string_view block, const Outline::List& experts,
                             const Outline& outline, bool may_differ,
                             std::vector<Finding>& findings) {
  std::string absent = absent_entries(block, experts, experts.rbegin()->first);
  const auto differs = [&](const auto& expert) { return expert.second != experts.begin()->second; };
  if (absent.empty() && !may_differ && std::ranges::any_of(experts, differs)) {
    std::set<u32> all;
    for (const auto& [number, places] : experts) all.insert(places.begin(), places.end());
    const auto& [number, places] = *std::ranges::find_if(
        experts, [&](const auto& expert) { return expert.second.size() < all.size(); });
    for (const u32 place : places) all.erase(place);
    const Outline::Member& member = outline.members[*all.begin()];
    absent = quote(fmt::format("{}.{}.{}", block, number,
                               member.after_expert.empty() ? member.start : member.after_expert));
  }
  if (absent.empty()) return;
  findings.push_back(make_finding(
      Code::missing_expert, {"", std::string(block)},
      "the experts lack {}, which loaders fill at random; save the model again", absent));
}

void check_experts(std::span<const OutputTensor> tensors, const Outline& outline,
                   const Dimensions& dimensions, std::vector<Finding>& findings) {
  const auto counts = dimensions.expert_counts();
  if (counts.empty()) return;
  // Experts that compute nothing come on top of the count, and need not have all tensors.
  const bool has_idle =
      !dimensions.counts_anywhere([](auto key) { return key == "zero_expert_num"; }).empty();
  const auto check_count = [&](std::string_view name, u64 found) {
    const auto explains = [&](const auto& count) {
      return found == count.value || (has_idle && found > count.value);
    };
    if (std::ranges::any_of(counts, explains)) return;
    findings.push_back(
        make_finding(Code::expert_count, {"", std::string(name)},
                     "{}, but {} has {}; restore the missing ones, or correct the config",
                     counts_text(counts), quote(name), count_of(found, "expert")));
  };
  for (const auto& [block, experts] : outline.experts) {
    if (is_side_name(block)) continue;
    check_count(block, experts.rbegin()->first + 1);
    check_experts_are_whole(block, experts, outline, has_idle, findings);
  }
  for (const OutputTensor& tensor : tensors) {
    if (tensor.shape.size() != 3 || !contains(tensor.name, ".experts.") ||
        is_side_name(tensor.name))
      continue;
    // One expert's own tensor, such as a convolution, is no stack.
    const auto rest = std::string_view(tensor.name).substr(tensor.name.rfind(".experts.") + 9);
    if (!is_digits(rest.substr(0, rest.find('.')))) check_count(tensor.name, tensor.shape[0]);
  }
}

/// Whether a component starts with an underscore. A name has few, so searching for them is quick.
bool has_private_component(std::string_view name) {
  for (size_t at = name.find('_'); at != std::string_view::npos; at = name.find('_', at + 1)) {
    if (at == 0 || name[at - 1] == '.') return true;
  }
  return false;
}

/// The rules that take out what torch.compile, FSDP and their like put into names.
std::vector<std::string> unwrapping_rules(std::span<const OutputTensor> tensors,
                                          const OutputTensor*& example) {
  std::map<std::string_view, size_t> inside;  // The most that one name has.
  std::set<std::string_view> in_front;
  for (const OutputTensor& tensor : tensors) {
    if (!has_private_component(tensor.name)) continue;
    const auto components = split(module_of(tensor.name), '.');
    for (const std::string_view wrapper :
         {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}) {
      const auto count =
          static_cast<size_t>(std::count(components.begin() + 1, components.end(), wrapper));
      if (count > 0) inside[wrapper] = std::max(inside[wrapper], count);
      if (components.front() == wrapper) in_front.insert(wrapper);
      if (!example && !(inside.empty() && in_front.empty())) example = &tensor;
    }
  }
  for (const std::string_view prefix : {"module.", "base_model.model."}) {
    const auto has_it = [&](const OutputTensor& tensor) { return tensor.name.starts_with(prefix); };
    if (tensors.empty() || !std::ranges::all_of(tensors, has_it)) continue;
    in_front.insert(prefix.substr(0, prefix.size() - 1));
    example = &tensors.front();
  }
  std::vector<std::string> rules;
  for (const auto& [wrapper, count] : inside)
    rules.insert(rules.end(), count, "--rename " + shell_word(fmt::format("*.{}.*=*.*", wrapper)));
  for (const std::string_view wrapper : in_front)
    rules.push_back("--rename " + shell_word(fmt::format("{}.*=*", wrapper)));
  return rules;
}

void check_wrappers(std::span<const OutputTensor> tensors, std::vector<Finding>& findings) {
  const OutputTensor* example = nullptr;
  const std::vector<std::string> rules = unwrapping_rules(tensors, example);
  if (!example) return;
  findings.push_back(make_finding(Code::wrapper_prefix, example->location(),
                                  "names such as {} were saved through a wrapper, so loaders find "
                                  "none of those weights; convert with {}",
                                  quote(example->name), join(rules, " ")));
}

void check_empty_weights(std::span<const OutputTensor> tensors, std::vector<Finding>& findings) {
  for (const OutputTensor& tensor : tensors) {
    if (tensor.shape.size() != 1 || tensor.shape[0] != 0 || !tensor.name.ends_with(".weight"))
      continue;
    findings.push_back(make_finding(Code::empty_weight, tensor.location(),
                                    "{} is empty, as DeepSpeed ZeRO-3 leaves weights that were not "
                                    "gathered; gather them, and save again",
                                    quote(tensor.name)));
  }
}

}  // namespace

std::vector<Finding> find_contradictions(std::span<const OutputTensor> tensors,
                                         std::span<const std::string> dropped_biases,
                                         const Embeddings& embeddings, const Config& config) {
  Outline outline;
  for (const OutputTensor& tensor : tensors) outline.add(tensor.name, tensor.shape.size());
  for (const std::string& name : dropped_biases) outline.excuse(name);
  outline.finish();

  const Dimensions dimensions(config.model);
  std::vector<Finding> findings;
  check_wrappers(tensors, findings);
  check_empty_weights(tensors, findings);
  check_layers(outline, dimensions, findings);
  check_experts(tensors, outline, dimensions, findings);
  check_embeddings(embeddings, dimensions, findings);
  for (Finding& finding : findings) {
    if (finding.location.file.empty()) finding.location.file = config.path;
  }
  return findings;
}

}  // namespace unquant
