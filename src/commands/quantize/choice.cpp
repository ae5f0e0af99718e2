#include "commands/quantize/choice.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "architecture/names.h"

namespace unquant::encode {
namespace {

// Why a matrix stays dense.
constexpr std::string_view outside_trunk = "outside the model's main layers";
constexpr std::string_view unknown_layer = "not known to be a linear layer that servers quantize";
constexpr std::string_view rearranged = "the loader rearranges or renames it without its scales";
constexpr std::string_view odd_shape = "the scheme's groups do not divide its shape";
constexpr std::string_view kept_by_user = "--keep";
constexpr std::string_view fused_with_dense = "servers fuse it with a layer that stays dense";
constexpr std::string_view not_of_experts = "this model has only its experts quantized";

bool is_trunk_word(std::string_view component) {
  return is_one_of(component, {"model", "language_model", "text_model", "transformer", "decoder",
                               "backbone", "gpt_neox", "thinker", "mtp", "layers", "h", "blocks"});
}

/// The first component that shows a module to be outside the numbered layers of a language model.
std::optional<std::string_view> foreign_component(std::string_view module) {
  const auto components = split(module, '.');
  const auto first = std::ranges::find_if_not(components, is_trunk_word);
  if (first == components.end()) return components.back();
  return is_digits(*first) && first != components.begin() ? std::nullopt : std::optional(*first);
}

bool is_served_projection(std::string_view module) {
  return !contains_any(module, {".indexer.", ".compressor."}) &&
         is_one_of(last_component(module), {"q_proj",
                                            "k_proj",
                                            "v_proj",
                                            "o_proj",
                                            "qkv_proj",
                                            "in_proj",
                                            "out_proj",
                                            "gate_proj",
                                            "up_proj",
                                            "down_proj",
                                            "gate_up_proj",
                                            "q_a_proj",
                                            "q_b_proj",
                                            "kv_b_proj",
                                            "kv_a_proj_with_mqa",
                                            "in_proj_qkv",
                                            "in_proj_z",
                                            "in_proj_qkvz",
                                            "w1",
                                            "w2",
                                            "w3",
                                            "fc1",
                                            "fc2",
                                            "c_attn",
                                            "c_fc",
                                            "c_proj",
                                            "query_key_value",
                                            "dense",
                                            "dense_h_to_4h",
                                            "dense_4h_to_h",
                                            "input_linear",
                                            "output_linear"});
}

std::string family_of(std::string_view module) {
  const std::string_view last = last_component(module);
  for (const Words family :
       {Words{"q_proj", "k_proj", "v_proj", "f_a_proj"}, Words{"gate_proj", "up_proj"},
        Words{"w1", "w3"}, Words{"q_a_proj", "kv_a_proj_with_mqa"},
        Words{"in_proj_qkv", "in_proj_z"}}) {
    if (is_one_of(last, family)) return fmt::format("{}{}", module_of(module), *family.begin());
  }
  return std::string(module);
}

/// "a.mlp.experts" for a tensor of the routed experts of "a.mlp"; else empty.
std::string_view experts_of(std::string_view name) {
  constexpr std::string_view word = ".experts.";
  const size_t at = name.find(word);
  return at == std::string_view::npos ? "" : name.substr(0, at + word.size() - 1);
}

/// From the list of layers on: "layers.3.mlp.gate".
std::string_view tail_of(std::string_view module) {
  const auto layer = split_at_number(module);
  return layer ? module.substr(module_of(layer->before).size()) : module;
}

std::string as_pattern(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0 && c != '_') escaped += '\\';
    escaped += c;
  }
  return escaped;
}

/// A matrix, or a stack of experts.
struct Candidate {
  const OutputTensor* tensor;
  std::string module;
  std::string unit;  ///< The candidates of one unit are all quantized, or none is.
  std::string_view reason{};
  std::vector<ChosenWeight> weights{};
  bool has_foreign_names = false;
};

class Chooser {
 public:
  Chooser(const ModelSet& set, const NamedScheme& scheme, Globs& kept, Findings& findings)
      : set_(set),
        about_(*set.description),
        schema_(set.schema.get()),
        layout_(about_.expert_layout()),
        scheme_(scheme),
        kept_(kept),
        findings_(findings) {
    for (const OutputTensor& tensor : set.tensors) tensors_.emplace(tensor.name, &tensor);
  }

  LayerChoice run() {
    const bool is_language_model = scheme_.target == NamedScheme::Target::language_model;
    if (is_language_model) check_architecture();
    for (const OutputTensor& tensor : set_.tensors) {
      if (!holds_floats(tensor) || tensor.units() == 0) continue;
      if (tensor.shape.size() == 2 && tensor.name.ends_with(".weight")) add_matrix(tensor);
      if (tensor.shape.size() == 3 && is_language_model) add_stack(tensor);
    }
    std::unordered_set<std::string_view> dense_units;
    for (Candidate& each : candidates_) {
      const bool is_kept =
          kept_.match(each.tensor->name, set_.weights->qualified(each.tensor->name));
      if (is_kept && each.reason.empty()) each.reason = kept_by_user;
      if (!each.reason.empty()) dense_units.insert(each.unit);
    }
    for (Candidate& each : candidates_) {
      if (each.reason.empty() && dense_units.contains(each.unit)) each.reason = fused_with_dense;
      if (each.reason.empty()) {
        accept(each);
      } else {
        choice_.dense.push_back({each.tensor->name, each.reason});
      }
    }
    if (choice_.chosen.empty()) refuse_nothing_chosen();
    choice_.settings.has_stacks = choice_.chosen.front().stacked.has_value();
    if (is_language_model) {
      check_share();
      if (schema_) check_converted();
      list_dense_modules();
    }
    return std::move(choice_);
  }

 private:
  bool quantizes_only_stacks() const { return layout_ && layout_->alternating; }

  void check_architecture() const {
    const Location config{about_.config.path.empty() ? about_.location().file : about_.config.path};
    if (about_.model_type.empty()) {
      fail(Code::bad_config, config,
           "there is no config with a model_type, which says what may be quantized; give the "
           "model's folder, or first convert it with --like BASE");
    }
    if (schema_ ? schema_->has_conv1d() : about_.has(&Architecture::has_conv1d))
      fail(Code::unsupported, config, "its layers are Conv1D, which no server quantizes");
    if (quantizes_only_stacks() && !scheme_.holds_stacks)
      fail(Code::unsupported, config, "a {} model is served only in mxfp4",
           quote(about_.model_type));
    if (about_.config.model["is_encoder_decoder"].is_set())
      doubt("it is an encoder and a decoder, and the rules are for decoders");
  }

  void doubt(std::string_view reason) const {
    findings_.add(Code::unknown_architecture, about_.location(),
                  "the layers of a {} model cannot be chosen with certainty: {}",
                  quote(about_.model_type), reason);
  }

  bool fits(u64 rows, u64 columns) const {
    return rows % scheme_.multiple == 0 && columns % scheme_.multiple == 0;
  }

  void add_matrix(const OutputTensor& tensor) {
    const std::string module(without_leaf(tensor.name));
    const bool is_one_file = scheme_.target == NamedScheme::Target::one_file;
    const std::string family = is_one_file ? module : family_of(module);
    const std::string_view experts = is_one_file ? "" : experts_of(tensor.name);
    std::string_view reason =
        is_one_file ? doubt_in_diffusion_model(tensor.name) : doubt_in_layer(module);
    if (reason.empty() && !fits(tensor.shape[0], tensor.shape[1])) reason = odd_shape;
    candidates_.push_back({&tensor,
                           module,
                           experts.empty() ? family : std::string(experts),
                           reason,
                           {{&tensor, module, tensor.shape[0], tensor.shape[1], family}}});
  }

  std::string_view doubt_in_diffusion_model(std::string_view name) {
    // A file with a whole pipeline has its text encoders under other prefixes.
    constexpr std::string_view denoiser = "model.diffusion_model.";
    const auto next = tensors_.lower_bound(denoiser);
    const bool has_others = next != tensors_.end() && next->first.starts_with(denoiser);
    bool is_in_layer = false;
    for (auto at = split_at_number(name); at; at = split_at_next_number(name, *at))
      is_in_layer = is_in_layer || ends_with_any(at->before, {"blocks", "layers"});
    if (!is_in_layer || (has_others && !name.starts_with(denoiser))) return outside_trunk;
    return contains_any(name, {"norm", "emb", ".gate.weight"}) ? unknown_layer : "";
  }

  std::string_view doubt_in_layer(const std::string& module) const {
    if (quantizes_only_stacks()) return not_of_experts;
    if (foreign_component(module)) return outside_trunk;
    if (!is_served_projection(module)) return unknown_layer;
    if (!schema_) return {};
    const auto place = schema_->place_of(module + ".weight");
    // transformers passes over layers that predict further tokens, and servers read them.
    if (!place) return schema_->is_complete ? "" : unknown_layer;
    if (place->converter) return is_plain_stacking(*place) ? "" : rearranged;
    const WantedTensor& wanted = schema_->tensors[place->tensor];
    if (wanted.role != WantedTensor::Role::linear) return unknown_layer;
    const bool scales_follow = schema_->renamed(module + ".weight_scale") ==
                               schema_->renamed(module + ".weight") + "_scale";
    return scales_follow && wanted.tie == place->tensor ? "" : rearranged;
  }

  static bool is_plain_stacking(const Schema::Place& place) {
    using enum ConversionStep::Action;
    return place.converter && place.converter->does(stack) &&
           std::ranges::all_of(place.converter->steps, [](const ConversionStep& step) {
             return step.action == stack || step.action == join;
           });
  }

  void add_stack(const OutputTensor& tensor) {
    const bool has_own_names = layout_ && layout_->form == ExpertLayout::Form::two_stacks;
    for (const Names& names : {has_own_names ? layout_->names : Names(),
                               Names{"experts.gate_up_proj", "experts.down_proj"}}) {
      for (size_t half = 0; half < names.size(); ++half) {
        const auto block = strip_suffix(tensor.name, fmt::format(".{}", names[half]));
        const auto other = tensors_.find(fmt::format("{}.{}", block.value_or(""), names[1 - half]));
        if (!block || other == tensors_.end()) continue;
        Candidate& stack =
            candidates_.emplace_back(Candidate{&tensor, *block + ".experts", *block + ".experts"});
        stack.reason = split_stack(stack, (half == 0 ? tensor : *other->second).shape,
                                   (half == 0 ? *other->second : tensor).shape, half == 1);
        return;
      }
    }
    const std::string experts(experts_of(tensor.name));
    if (!experts.empty()) candidates_.push_back({&tensor, experts, experts, unknown_layer});
  }

  /// Gives a stack a weight for each of its experts' projections, or returns why it stays dense.
  std::string_view split_stack(Candidate& stack, const Shape& both, const Shape& down,
                               bool is_down) {
    const OutputTensor& tensor = *stack.tensor;
    if (foreign_component(stack.module)) return outside_trunk;
    if (both.size() != 3 || down.size() != 3) return unknown_layer;
    const bool is_transposed = both == Shape{down[0], down[2], 2 * down[1]};
    if (!is_transposed && both != Shape{down[0], 2 * down[2], down[1]}) return unknown_layer;
    const u64 inner = down[is_transposed ? 1 : 2];
    const u64 hidden = down[is_transposed ? 2 : 1];
    if (quantizes_only_stacks()) {
      stack.weights = {{&tensor, tensor.name, tensor.shape[2], tensor.shape[1], {}, down[0], true}};
      return is_transposed && inner % 32 == 0 && hidden % 32 == 0 ? "" : odd_shape;
    }
    if (tensors_.contains(tensor.name + "_bias")) return unknown_layer;
    if (!fits(inner, hidden)) return odd_shape;

    const auto is_loaded = [&](std::string_view name) {
      const auto place = schema_
                             ? schema_->place_of(fmt::format("{}.0.{}.weight", stack.module, name))
                             : std::nullopt;
      return place && is_plain_stacking(*place);
    };
    const Names names =
        is_loaded("w1") ? Names{"w1", "w3", "w2"} : Names{"gate_proj", "up_proj", "down_proj"};
    // Servers alone read the layers that the class has no place for, and those read split experts.
    stack.has_foreign_names = !is_loaded(names[0]) && (!schema_ || schema_->place_of(tensor.name));
    for (u64 expert = 0; expert < down[0]; ++expert) {
      for (u64 part = is_down ? 2 : 0; part < (is_down ? 3 : 2); ++part) {
        const std::string module = fmt::format("{}.{}.{}", stack.module, expert, names[part]);
        const u64 start = expert * tensor.shape[1] * tensor.shape[2];
        const u64 before = part == 1 ? inner * (is_transposed ? 1 : hidden) : 0;
        stack.weights.push_back({&tensor,
                                 module,
                                 is_down ? hidden : inner,
                                 is_down ? inner : hidden,
                                 family_of(module),
                                 {},
                                 is_transposed,
                                 start + before,
                                 is_transposed && !is_down ? 2 * inner : 0});
      }
    }
    return {};
  }

  void accept(Candidate& candidate) {
    if (candidate.has_foreign_names && !std::exchange(has_foreign_names_, true)) {
      findings_.add(Code::foreign_names, candidate.tensor->location(),
                    "{} would be split into a weight for each expert, which transformers does not "
                    "load in a {} model, though some servers do",
                    quote(candidate.tensor->name), quote(about_.model_type));
    }
    choice_.has_experts = choice_.has_experts || candidate.unit.ends_with(".experts");
    for (ChosenWeight& weight : candidate.weights) {
      if (weight.columns % choice_.settings.group != 0) choice_.settings.group = scheme_.multiple;
      choice_.chosen.push_back(std::move(weight));
    }
  }

  [[noreturn]] void refuse_nothing_chosen() const {
    // The reason of a layer that came nearest to being chosen says the most.
    auto example = std::ranges::find_if(candidates_, [](const Candidate& each) {
      return is_one_of(each.reason, {odd_shape, kept_by_user, rearranged});
    });
    if (example == candidates_.end()) example = candidates_.begin();
    fail(Code::unsupported, about_.location(), "{} would quantize none of its tensors{}",
         scheme_.name,
         candidates_.empty()
             ? ""
             : fmt::format("; {}, which is {}, stays dense: {}", quote(example->tensor->name),
                           shape_text(example->tensor->shape), example->reason));
  }

  /// Doubts a choice that leaves most weights dense, since the rules then hardly know the model.
  void check_share() const {
    u64 passed = 0;
    u64 failed = 0;
    u64 misshapen = 0;
    for (const Candidate& each : candidates_) {
      if (is_one_of(each.reason, {outside_trunk, not_of_experts}) || contains(each.module, "embed"))
        continue;
      const bool passes = is_one_of(each.reason, {"", kept_by_user, fused_with_dense});
      (passes ? passed : failed) += each.tensor->units();
      if (each.reason == odd_shape) misshapen += each.tensor->units();
    }
    if (passed >= failed) return;
    doubt(fmt::format("most of its layers' weights would stay dense, {}",
                      2 * misshapen > failed
                          ? fmt::format("since {} needs rows and columns that are multiples of {}",
                                        scheme_.name, scheme_.multiple)
                          : "as --dry-run with --allow unknown-architecture shows"));
  }

  /// transformers expects scales with every weight that it joins or splits while loading. It cannot
  /// split one in any quantized model, and in a packed one it loses those that it joins.
  void check_converted() const {
    std::unordered_map<const OutputTensor*, std::string_view> reasons;
    for (const Candidate& each : candidates_) reasons.emplace(each.tensor, each.reason);
    const OutputTensor* kept = nullptr;
    for (const OutputTensor& tensor : set_.tensors) {
      const auto reason = reasons.find(&tensor);
      const bool is_candidate = reason != reasons.end();
      if (!tensor.name.ends_with(".weight") || (is_candidate && reason->second.empty())) continue;
      const auto place = schema_->place_of(tensor.name);
      if (!place || !place->converter) continue;
      if (!scheme_.is_packed && schema_->targets_of(*place).size() == 1) continue;
      if (!is_candidate || !is_one_of(reason->second, {kept_by_user, fused_with_dense})) {
        doubt(fmt::format("{} stays dense, and in {} transformers then fails to rearrange it",
                          quote(tensor.name), scheme_.name));
        return;
      }
      kept = &tensor;
    }
    if (!kept) return;
    findings_.add(Code::loader_fault, kept->location(),
                  "--keep leaves {} dense, which vLLM reads, but in {} transformers fails to load "
                  "dense experts; for transformers, use fp8",
                  quote(kept->name), scheme_.name);
  }

  void list_dense_modules() {
    std::set<std::string> modules{"lm_head"};  // A tied head is not stored.
    for (const Candidate& each : candidates_) {
      if (each.reason.empty()) continue;
      modules.insert(each.module);
      if (each.unit.ends_with(".experts")) modules.insert(each.unit);
    }
    if (schema_) add_loaded_names(modules);

    std::unordered_set<std::string_view> chosen_tails;
    std::unordered_set<std::string_view> chosen_words;
    for (const ChosenWeight& weight : choice_.chosen) {
      chosen_tails.insert({tail_of(weight.module), tail_of(experts_of(weight.module))});
      for (const std::string_view word : split(weight.module, '.')) chosen_words.insert(word);
    }
    std::set<std::string> patterns;
    for (const std::string& module : modules) {
      const auto word = foreign_component(module);
      if (word ? chosen_words.contains(*word) : chosen_tails.contains(tail_of(module))) continue;
      patterns.insert(word ? fmt::format(R"((.*\.)?{}(\.|$))", as_pattern(*word))
                           : fmt::format(R"((.*\.)?{}$)", as_pattern(tail_of(module))));
    }
    choice_.settings.dense_modules.assign(modules.begin(), modules.end());
    choice_.settings.dense_patterns.assign(patterns.begin(), patterns.end());
  }

  /// The loader would quantize each of its linear layers and experts that the config does not name.
  void add_loaded_names(std::set<std::string>& modules) const {
    std::vector<bool> is_chosen(schema_->tensors.size());
    for (const Candidate& each : candidates_) {
      const auto place = each.reason.empty() ? schema_->place_of(each.tensor->name) : std::nullopt;
      if (place) is_chosen[place->tensor] = true;
    }
    for (size_t i = 0; i < is_chosen.size(); ++i) {
      const WantedTensor& wanted = schema_->tensors[i];
      const bool is_stack = wanted.shape && wanted.shape->size() == 3 &&
                            without_leaf(wanted.name).ends_with(".experts");
      if (!is_chosen[i] && (is_stack || wanted.role == WantedTensor::Role::linear))
        modules.emplace(without_leaf(wanted.name));
    }
  }

  const ModelSet& set_;
  const Description& about_;
  const Schema* schema_;
  const ExpertLayout* layout_;
  const NamedScheme& scheme_;
  Globs& kept_;
  Findings& findings_;
  std::map<std::string_view, const OutputTensor*> tensors_;
  std::vector<Candidate> candidates_;
  bool has_foreign_names_ = false;
  LayerChoice choice_;
};

}  // namespace

LayerChoice choose_layers(const ModelSet& set, const NamedScheme& scheme, Globs& kept,
                          Findings& findings) {
  return Chooser(set, scheme, kept, findings).run();
}

}  // namespace unquant::encode
