#include "model/contradictions.h"

#include <algorithm>
#include <set>

#include "model/selection.h"

namespace unquant {
namespace {

using Counts = Dimensions::Counts;
using Places = std::vector<u32>;

/// Each kind of layer is compared with every other, and no real model has more than a few.
constexpr size_t most_kinds_of_layer = 256;

struct Stack {
  std::string_view prefix;
  const Outline::List* layers;

  u64 length() const { return layers->rbegin()->first + 1; }
};

std::string_view first_component(std::string_view name) { return name.substr(0, name.find('.')); }

class LayerChecker {
 public:
  LayerChecker(const Outline& outline, const Dimensions& dimensions, std::vector<Finding>& findings)
      : outline_(outline), dimensions_(dimensions), findings_(findings) {
    for (const auto& [prefix, layers] : outline.stacks) {
      if (is_transformer(layers)) stacks_.push_back({prefix, &layers});
    }
  }

  void run() {
    const Json& top = dimensions_.top;
    const Json& text = dimensions_.text;
    if (!dimensions_.flag("is_encoder_decoder")) {
      auto candidates = main_stacks([](auto) { return true; });
      if (candidates.empty() && &text == &top) candidates = stacks_;
      if (!dimensions_.widths().empty()) check(layer_counts(text), candidates);
    } else {
      if (top["encoder_config"].is_null()) {
        Counts counts = layer_counts(text, {"encoder_layers", "num_encoder_layers"});
        // The encoder may be a vision model under a plain name.
        if (!counts.empty())
          std::ranges::copy(layer_counts(top["vision_config"]), std::back_inserter(counts));
        check(counts, main_stacks([](auto prefix) {
                return contains(prefix, "encoder") && !contains(prefix, "decoder");
              }));
      }
      check(Dimensions::counts_in(text, {"decoder_layers", "num_decoder_layers"}),
            main_stacks([](auto prefix) { return contains(prefix, "decoder"); }));
    }
    if (top["auto_map"].is_set()) return;
    std::vector<Stack> towers = stacks_;
    std::erase_if(towers, [](const Stack& stack) { return !contains(stack.prefix, "vis"); });
    check(layer_counts(top["vision_config"], {"depth"}), towers);
  }

 private:
  /// Whether the layers have attention or norms. Lists of convolutions have other counts.
  bool is_transformer(const Outline::List& layers) const {
    return std::ranges::any_of(layers, [&](const auto& layer) {
      return std::ranges::any_of(layer.second, [&](u32 place) {
        return contains_any(lowercase(outline_.members[place].text()), {"att", "norm"});
      });
    });
  }

  std::vector<Stack> main_stacks(const Dimensions::KeyTest& wanted) const {
    std::vector<Stack> stacks = stacks_;
    std::erase_if(stacks, [&](const Stack& stack) {
      return is_side_name(stack.prefix) || !wanted(stack.prefix);
    });
    return stacks;
  }

  static Counts layer_counts(const Json& level, Words more_keys = {}) {
    Counts counts =
        Dimensions::counts_in(level, {"num_hidden_layers", "num_layers", "n_layer", "n_layers"});
    std::ranges::copy(Dimensions::counts_in(level, more_keys), std::back_inserter(counts));
    return counts;
  }

  void check(const Counts& counts, const std::vector<Stack>& candidates) {
    if (counts.empty() || candidates.empty()) return;
    bool any_fits = false;
    for (const Stack& stack : candidates) {
      const auto count =
          std::ranges::find_if(counts, [&](const auto& each) { return fits(stack, each.value); });
      if (count == counts.end()) continue;
      any_fits = true;
      check_gaps(stack, *count);
      check_completeness(stack, count->value);
    }
    if (any_fits) return;
    const Stack longest = std::ranges::max(candidates, {}, &Stack::length);
    // Loaders pass over spare layers.
    const Dimensions::Count most = std::ranges::max(counts, {}, &Dimensions::Count::value);
    const bool has_spare = longest.length() > most.value;
    if (has_spare) {
      check_gaps(longest, most);
      check_completeness(longest, most.value);
    }
    findings_.push_back(mild_if(
        has_spare,
        make_finding(
            Code::layer_count, {"", std::string(longest.prefix)},
            "{}, but {} has {}, so loaders fill layers at random or leave some out; restore the "
            "missing ones, or correct the config",
            counts_text(counts), quote(longest.prefix), count_of(longest.length(), "layer"))));
  }

  /// Multi-token prediction layers follow the others, and the config's count leaves them out.
  bool fits(const Stack& stack, u64 count) const {
    if (stack.length() <= count) return stack.length() == count;
    if (dimensions_.predicts_ahead()) return true;
    std::set<u32> usual;
    for (const auto& [number, places] : *stack.layers) {
      if (number < count) usual.insert(places.begin(), places.end());
      if (!std::ranges::all_of(places, [&](u32 place) { return usual.contains(place); }))
        return true;
    }
    return false;
  }

  void check_gaps(const Stack& stack, const Dimensions::Count& count) {
    const std::string absent = absent_entries(stack.prefix, *stack.layers, count.value);
    if (absent.empty()) return;
    findings_.push_back(make_finding(Code::missing_layer, {"", std::string(stack.prefix)},
                                     "{}, but there is no tensor of {}, which loaders fill at "
                                     "random; save the model again",
                                     counts_text({count}), absent));
  }

  /// A layer is incomplete if its tensors are a unique subset of those of several like it.
  void check_completeness(const Stack& stack, u64 count) {
    std::map<Places, std::vector<u64>> kinds;
    for (const auto& [number, places] : *stack.layers) {
      if (number < count) kinds[places].push_back(number);
    }
    if (kinds.size() > most_kinds_of_layer) return;
    const u64 sharing = dimensions_.text["num_kv_shared_layers"].count().value_or(0);
    for (const auto& [places, numbers] : kinds) {
      const u64 number = numbers.front();
      if (numbers.size() > 1 || number + sharing >= count) continue;
      std::vector<std::string> names;
      for (const u32 place : lacking(places, number, kinds, count)) {
        const Outline::Member& member = outline_.members[place];
        if ((number == 0 || number == count - 1) && may_lack_at_an_end(member, places)) continue;
        names.push_back(quote(fmt::format("{}.{}.{}", stack.prefix, number, member.text())));
      }
      if (names.empty()) continue;
      findings_.push_back(make_finding(
          Code::incomplete_layer, {"", fmt::format("{}.{}", stack.prefix, number)},
          "a layer lacks {}, which the others like it have and loaders fill at random; save the "
          "model again",
          first_few(names)));
    }
  }

  /// The members that layer `number` lacks, but that all larger kinds of layer like it have.
  Places lacking(const Places& own, u64 number, const std::map<Places, std::vector<u64>>& kinds,
                 u64 count) const {
    std::optional<Places> common;
    for (const auto& [places, numbers] : kinds) {
      if (numbers.size() < 2 || !std::ranges::includes(places, own)) continue;
      const auto agrees = [&](u64 other) { return are_configured_alike(number, other, count); };
      if (std::ranges::count_if(numbers, agrees) < 2) continue;
      Places both;
      std::ranges::set_intersection(places, common.value_or(places), std::back_inserter(both));
      common = std::move(both);
    }
    Places missing;
    if (common) std::ranges::set_difference(*common, own, std::back_inserter(missing));
    return missing;
  }

  /// A list with an entry for each layer, such as `layer_types`, may explain a difference.
  bool are_configured_alike(u64 a, u64 b, u64 count) const {
    return std::ranges::all_of(dimensions_.members(), [&](const Json::Member* member) {
      const auto items = member->second.items();
      return items.size() < count || items[a] == items[b];
    });
  }

  /// First and last layers often do without a norm, or without a whole part.
  bool may_lack_at_an_end(const Outline::Member& member, const Places& own) const {
    return member.rank < 2 || std::ranges::none_of(own, [&](u32 place) {
             return first_component(outline_.members[place].start) == first_component(member.start);
           });
  }

  const Outline& outline_;
  const Dimensions& dimensions_;
  std::vector<Finding>& findings_;
  std::vector<Stack> stacks_;
};

/// Checks a model's stacks of layers against the counts in its config, and against each other.
void check_layers(const Outline& outline, const Dimensions& dimensions,
                  std::vector<Finding>& findings) {
  // In these models the count is not that of the stored layers, or no two layers need be alike.
  const bool irregular = std::ranges::any_of(dimensions.text.members(), [](const auto& member) {
    return !member.second.is_null() &&
           (is_one_of(member.first, {"block_configs", "cross_attention_layers"}) ||
            contains_any(member.first, {"loops", "cycles"}));
  });
  if (!irregular) LayerChecker(outline, dimensions, findings).run();
}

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

std::vector<Finding> guess_contradictions(const Suspect& model) {
  Outline outline;
  for (const OutputTensor& tensor : model.tensors) outline.add(tensor.name, tensor.shape.size());
  for (const std::string& name : model.dropped_biases) outline.excuse(name);
  outline.finish();

  const Dimensions dimensions(model.config.model);
  std::vector<Finding> findings;
  check_layers(outline, dimensions, findings);
  check_experts(model.tensors, outline, dimensions, findings);
  check_embeddings(model.embeddings, dimensions, findings);
  return findings;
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

/// Reports a model saved with peft's wrappers in place, unless custom code may expect such names.
void check_merged(std::span<const OutputTensor> tensors, const Config& config,
                  std::vector<Finding>& findings) {
  const auto wrapped = std::ranges::find_if(tensors, [](const OutputTensor& tensor) {
    return ends_with_any(tensor.name,
                         {".base_layer.weight", ".lora_A.default.weight", ".lora_A.weight"});
  });
  if (wrapped == tensors.end() || config.model["auto_map"].is_set()) return;
  findings.push_back(make_finding(
      Code::unmerged_weights, wrapped->location(),
      "names such as {} show an adapter that was never merged, so loaders "
      "leave it out, or fill its layers at random; call merge_and_unload before saving",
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
  const auto has_class = [&](const auto& test) {
    return std::ranges::any_of(architectures, test, &Json::string);
  };
  // Encoders and classifiers have the setting too, but no head.
  if (!architectures.empty() && !has_class(generates_text)) return std::nullopt;

  const auto is_head = [](std::string_view name) {
    const std::string dotted = fmt::format(".{}", name);
    return contains(dotted, "lm_head") || dotted.starts_with(".output.") ||
           (contains_any(dotted, {".embed_out.", ".output_layer.", ".output_projection.",
                                  ".log_softmax.", ".proj_out.", ".head."}) &&
            !contains_any(dotted, {"vision", "visual", "audio"}));
  };
  // Writers put the head first or last.
  if (names.empty() || is_head(names.back()) || std::ranges::any_of(names, is_head))
    return std::nullopt;

  // Embedding models and the text encoders of pipelines keep the class of the model that they came
  // from.
  const bool is_certain =
      has_class([](std::string_view name) { return name.ends_with("ForCausalLM"); }) &&
      !is_component && !config.model["auto_map"].is_set() &&
      std::ranges::any_of(names, [](std::string_view name) { return name.starts_with("model."); });
  return mild_if(
      !is_certain,
      make_finding(
          Code::missing_lm_head, {config.path},
          "tie_word_embeddings is false, but there is no lm_head, so loaders fill it at random; "
          "save the head, or tie the embeddings"));
}

std::vector<Finding> find_contradictions(const Suspect& model) {
  const auto& [tensors, dropped_biases, embeddings, config, conformance, is_component] = model;
  std::vector<Finding> findings;
  check_wrappers(tensors, findings);
  check_merged(tensors, config, findings);
  std::ranges::move(find_empty_weights(tensors), std::back_inserter(findings));
  // Each of those faults would also show as many tensors that are missing or of a wrong shape.
  if (conformance && findings.empty()) findings = conformance->findings(config.model, is_component);
  // A known class may hold a language model of an unknown type.
  const auto holds_unknown_model = [&] {
    const Dimensions dimensions(model.config.model);
    return &dimensions.text != &dimensions.top && !model.conformance->is_complete() &&
           model.conformance->embeddings().inputs.empty();
  };
  if (!conformance || holds_unknown_model()) {
    for (Finding& guess : guess_contradictions(model)) {
      if (!conformance || !conformance->covers(guess.location.tensor))
        findings.push_back(std::move(guess));
    }
  }
  for (Finding& finding : findings) {
    if (finding.location.file.empty()) finding.location.file = config.path;
  }
  return findings;
}

}  // namespace unquant
