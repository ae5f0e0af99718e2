#include "model/contradictions.h"

#include <algorithm>
#include <set>

#include "model/layer_checks.h"
#include "model/wrappers.h"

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

void check_wrappers(std::span<const OutputTensor> tensors, std::vector<Finding>& findings) {
  const Wrapping wrapping = find_wrapping(tensors);
  if (wrapping.rules.empty()) return;
  std::vector<std::string> flags;
  flags.reserve(wrapping.rules.size());
  for (const auto& [from, to] : wrapping.rules)
    flags.push_back("--rename " + shell_word(fmt::format("{}={}", from, to)));
  findings.push_back(make_finding(Code::wrapper_prefix, wrapping.example,
                                  "names such as {} were saved through a wrapper, so loaders find "
                                  "none of those weights; convert with {}",
                                  quote(wrapping.example.tensor), join(flags, " ")));
}

/// A model that peft has wrapped was saved whole. Code of its own may well expect such names.
void check_merged(std::span<const OutputTensor> tensors, const Config& config,
                  std::vector<Finding>& findings) {
  const auto wrapped = std::ranges::find_if(tensors, [](const OutputTensor& tensor) {
    return tensor.name.ends_with(".base_layer.weight");
  });
  if (wrapped == tensors.end() || config.model["auto_map"].is_set()) return;
  findings.push_back(
      make_finding(Code::unmerged_weights, wrapped->location(),
                   "names such as {} show an adapter that was never merged, so loaders "
                   "fill those layers at random; call merge_and_unload before saving",
                   quote(wrapped->name)));
}

}  // namespace

std::vector<Finding> find_empty_weights(std::span<const OutputTensor> tensors) {
  std::vector<Finding> findings;
  for (const OutputTensor& tensor : tensors) {
    if (tensor.shape.size() != 1 || tensor.shape[0] != 0 ||
        !(tensor.name.ends_with(".weight") || contains(tensor.name, ".lora_")))
      continue;
    findings.push_back(make_finding(Code::empty_weight, tensor.location(),
                                    "{} is empty, as DeepSpeed ZeRO-3 leaves weights that were not "
                                    "gathered; gather them, and save again",
                                    quote(tensor.name)));
  }
  return findings;
}

std::optional<Finding> find_missing_head(std::span<const std::string_view> names,
                                         const Config& config, bool is_component) {
  if (config.model_setting("tie_word_embeddings").boolean() != false) return std::nullopt;
  const auto architectures = config.model["architectures"].items();
  const auto has_class = [&](Words endings) {
    return std::ranges::any_of(
        architectures, [&](const Json& name) { return ends_with_any(name.string(), endings); });
  };
  // Encoders and classifiers have the setting too, but no head.
  if (!architectures.empty() &&
      !has_class({"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"}))
    return std::nullopt;

  const auto is_head = [](std::string_view name) {
    const std::string dotted = fmt::format(".{}", name);
    const auto has_any = [&](Words parts) { return contains_any(dotted, parts); };
    return has_any({"lm_head"}) || dotted.starts_with(".output.") ||
           (has_any({".embed_out.", ".output_layer.", ".output_projection.", ".log_softmax.",
                     ".proj_out.", ".head."}) &&
            !has_any({"vision", "visual", "audio"}));
  };
  // Writers put the head first or last.
  if (names.empty() || is_head(names.back()) || std::ranges::any_of(names, is_head))
    return std::nullopt;

  // Embedding models and the text encoders of pipelines keep the class of the model that they came
  // from.
  const bool is_certain =
      has_class({"ForCausalLM"}) && !is_component && !config.model["auto_map"].is_set() &&
      std::ranges::any_of(names, [](std::string_view name) { return name.starts_with("model."); });
  return mild_if(
      !is_certain,
      make_finding(
          Code::missing_lm_head, {config.path},
          "tie_word_embeddings is false, but there is no lm_head, so loaders fill it at random; "
          "save the head, or tie the embeddings"));
}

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
  check_merged(tensors, config, findings);
  std::ranges::move(find_empty_weights(tensors), std::back_inserter(findings));
  check_layers(outline, dimensions, findings);
  check_experts(tensors, outline, dimensions, findings);
  check_embeddings(embeddings, dimensions, findings);
  for (Finding& finding : findings) {
    if (finding.location.file.empty()) finding.location.file = config.path;
  }
  return findings;
}

}  // namespace unquant
