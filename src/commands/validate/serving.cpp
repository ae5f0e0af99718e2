#include "commands/validate/validate.h"

#include <algorithm>

#include "architecture/names.h"
#include "base/patterns.h"
#include "model/activation_scales.h"

namespace unquant {
namespace {

/// Strips wrapper prefixes such as `model.` from a name, or from a regex that escapes their dots.
std::string_view unwrapped(std::string_view name) {
  for (size_t before = 0; before != name.size();) {
    before = name.size();
    for (const std::string_view wrapper :
         {"model.", "model\\.", "language_model.", "language_model\\."}) {
      if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
    }
  }
  return name;
}

/// The name under which servers fuse `module` with its neighbours; else `module`.
std::string fused_name(std::string_view module) {
  const std::string_view last = last_component(module);
  const std::string parent(module_of(module));
  if (is_one_of(last, {"q_proj", "k_proj", "v_proj"})) return parent + "qkv_proj";
  return is_one_of(last, {"gate_proj", "up_proj"}) ? parent + "gate_up_proj" : std::string(module);
}

/// Regular expressions, and substrings or globs, with an index over all of them.
class ModulePatterns {
 public:
  void add(std::string_view text, bool is_expression) {
    using enum PatternIndex::Syntax;
    if (text.empty() && !is_expression) return;
    const std::optional<Regex>& expression =
        expressions_.emplace_back(is_expression ? std::optional(Regex(text)) : std::nullopt);
    // An expression that cannot be read here may well match in Python, so it is tried on every
    // name.
    const bool unreadable = expression && !expression->matches_start("");
    patterns_.push_back({unreadable ? "" : text, is_expression ? regex : glob});
  }

  /// Call it after the last `add`.
  void finish() { index_ = PatternIndex(patterns_); }

  bool match(const std::string& module, bool strictly = false) const {
    return std::ranges::any_of(index_.candidates(module), [&](size_t i) {
      if (expressions_[i]) return expressions_[i]->matches_start(module).value_or(!strictly);
      const std::string text(patterns_[i].text);
      return (!strictly && contains(module, text)) || matches_glob(module, text);
    });
  }

 private:
  std::vector<PatternIndex::Pattern> patterns_;
  std::vector<std::optional<Regex>> expressions_;  // Parallel to `patterns_`.
  PatternIndex index_;
};

/// The modules that a config tells loaders to leave unquantized. Loaders match its entries in
/// different ways, and a module counts as exempt if any of those ways would.
class Exemptions {
 public:
  explicit Exemptions(const Description& about) {
    for (const auto& [settings, file] : about.settings()) {
      for (const char* key :
           {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"}) {
        const Json& list = (*settings)[key];
        for (const Json& entry : list.is_array() ? list.items() : std::span(&list, 1)) {
          std::string_view text = entry.string();
          const bool is_expression = text.starts_with("re:");
          if (is_expression) text.remove_prefix(text.starts_with("re:^") ? 4 : 3);
          as_written_.add(text, is_expression);
          // In the expression "model.*head", the dot is not the wrapper's.
          const std::string_view rest = unwrapped(text);
          const bool cuts_a_repeat = is_expression && rest.find_first_of("*+?{") == 0;
          unwrapped_.add(cuts_a_repeat ? text : rest, is_expression);
        }
      }
    }
    as_written_.finish();
    unwrapped_.finish();
  }

  bool covers(std::string_view module) const {
    const auto is_listed = [&](const std::string& name) {
      return as_written_.match(name) || unwrapped_.match(std::string(unwrapped(name)));
    };
    return is_listed(std::string(module)) || is_listed(fused_name(module));
  }

  /// Whether every loader takes the module to be exempt: its whole name, or an expression, is
  /// listed.
  bool surely_covers(const std::string& module) const { return as_written_.match(module, true); }

 private:
  ModulePatterns as_written_;
  ModulePatterns unwrapped_;
};

/// P for P.weight, and X for fused experts X.
std::string_view layer_of(std::string_view weight) {
  return weight.ends_with(".weight") ? without_leaf(weight) : weight;
}

/// A matrix under the name that servers load it by, though it may since have been fused.
struct StoredLayer {
  std::string_view name;
  const StoredTensor* codes;
  bool quantized;

  std::string weight() const {
    return std::string(name) + (codes->name.starts_with(std::string(name) + '.') ? ".weight" : "");
  }
  Location location() const { return {codes->file->path(), weight()}; }
};

void for_each_layer(const ModelSet& set, const auto& visit) {
  for (const OutputTensor& tensor : set.tensors) {
    for (const Segment& segment : tensor.segments) {
      const StoredTensor& codes = segment.recipe.codes();
      const bool quantized = segment.recipe.quantized();
      if (quantized ? tensor.shape.size() < 2
                    : codes.rank() != 2 || !codes.name.ends_with(".weight"))
        continue;
      std::string_view name = layer_of(tensor.name);
      if (set.had_split_experts && (tensor.segments.size() > 1 || !codes.name.starts_with(name)))
        name = without_leaf(codes.name);
      visit(StoredLayer{name, &codes, quantized});
    }
  }
}

bool is_embedding(std::string_view layer) {
  if (last_component(layer).starts_with("shard_")) layer = without_leaf(layer);
  if (is_digits(last_component(layer))) layer = without_leaf(layer);
  const std::string_view last = last_component(layer);
  return contains(last, "embed") || is_one_of(last, {"wte", "wpe", "shared"});
}

void check_activation_scales_exist(const ModelSet& set, Findings& findings) {
  const ActivationScales rule = set.description->activation_scales;
  const WeightSet& weights = *set.weights;
  if (rule == ActivationScales::unstated || weights.extent == WeightSet::Extent::lone_shard) return;
  std::unordered_set<std::string_view> scaled;
  const auto note = [&](std::string_view name) {
    if (const auto layer = layer_of_activation_scale(name)) scaled.insert(*layer);
  };
  for (const StoredTensor* tensor : weights.tensors) note(tensor->name);
  for (const std::string& name : weights.unavailable) note(name);
  if (rule == ActivationScales::all_or_none && scaled.empty()) return;

  for_each_layer(set, [&](const StoredLayer& layer) {
    if (!layer.quantized || scaled.contains(layer.name) || is_embedding(layer.name)) return;
    findings.add(Code::missing_activation_scale, layer.location(),
                 "{} has no activation scale, though the config says that those are static, so "
                 "servers fail or use an unset one; calibrate again with data that reaches it",
                 quote(layer.weight()));
  });
}

/// The last two components of a module that are not numbers: what layers of one kind share.
std::string kind_of_layer(std::string_view module) {
  std::vector<std::string_view> words = split(module, '.');
  std::erase_if(words, is_digits);
  std::string kind;
  for (const std::string_view word : std::span(words).last(std::min<size_t>(words.size(), 2)))
    kind.append(".").append(word);
  return kind;
}

/// The dense layers of a kind that is quantized elsewhere in the model. Kinds that never are, such
/// as heads, embeddings and routers, may well be no linear layers.
std::vector<StoredLayer> guess_dense_linear_layers(const ModelSet& set) {
  std::vector<StoredLayer> dense;
  std::unordered_set<std::string> unseen_kinds;
  for_each_layer(set, [&](const StoredLayer& layer) {
    if (!layer.quantized) unseen_kinds.insert(kind_of_layer(dense.emplace_back(layer).name));
  });
  for_each_layer(set, [&](const StoredLayer& layer) {
    const auto ends_alike = [&](const std::string& kind) {
      return is_digits(last_component(layer.name)) ||
             ends_with_components(kind, last_component(layer.name));
    };
    // Working out the kind of every layer would be slow.
    if (layer.quantized &&
        (unseen_kinds.size() > 16 || std::ranges::any_of(unseen_kinds, ends_alike)))
      unseen_kinds.erase(kind_of_layer(layer.name));
  });
  std::erase_if(dense, [&](const StoredLayer& layer) {
    return unseen_kinds.contains(kind_of_layer(layer.name));
  });
  return dense;
}

/// What the loader makes of a layer's weight, if it takes that as it is.
const WantedTensor* wanted_for(const ModelSet& set, const StoredLayer& layer) {
  return set.schema ? set.schema->plain_target_of(layer.weight()) : nullptr;
}

/// Loaders build every linear layer quantized unless the config exempts it.
void check_dense_layers_are_listed(const ModelSet& set, const Exemptions& exemptions,
                                   Findings& findings) {
  const auto is_linear = [](const WantedTensor* wanted) {
    return wanted && wanted->role == WantedTensor::Role::linear;
  };
  std::vector<StoredLayer> dense = guess_dense_linear_layers(set);
  if (set.description->quantizes_by_class) {
    std::erase_if(dense, [&](const StoredLayer& layer) { return wanted_for(set, layer); });
    for_each_layer(set, [&](const StoredLayer& layer) {
      if (!layer.quantized && is_linear(wanted_for(set, layer))) dense.push_back(layer);
    });
  }
  for (const StoredLayer& layer : dense) {
    const WantedTensor* wanted = wanted_for(set, layer);
    if (exemptions.covers(layer.name) ||
        (wanted && (!is_linear(wanted) || exemptions.covers(layer_of(wanted->name)))))
      continue;
    findings.add(Code::unlisted_dense_layer, layer.location(),
                 "{} is dense, but the config does not exempt it, so loaders read it as codes; add "
                 "its module to the config's list of ignored layers",
                 quote(layer.weight()));
  }
}

/// A head that is tied to the embedding is not stored, but it is a linear layer all the same.
void check_tied_head_is_listed(const ModelSet& set, const Exemptions& exemptions,
                               Findings& findings) {
  if (!set.coverage || !set.description->quantizes_by_class || !set.embeddings.heads.empty() ||
      set.embeddings.inputs.empty() || set.embeddings.inputs.front().quantized())
    return;
  for (const WantedTensor& tensor : set.schema->tensors) {
    if (tensor.role != WantedTensor::Role::linear || &set.schema->tensors[tensor.tie] == &tensor ||
        set.schema->token_axis(tensor) != 0 || exemptions.covers(layer_of(tensor.name)))
      continue;
    findings.add(Code::unlisted_dense_layer, {set.weights->config.path, tensor.name},
                 "{} is tied to the dense embedding, but the config does not exempt it, so loaders "
                 "read it as codes; add its module to the config's list of ignored layers",
                 quote(tensor.name));
  }
}

void check_quantized_layers_are_not_listed(const ModelSet& set, const Exemptions& exemptions,
                                           Findings& findings) {
  std::optional<StoredLayer> first;
  u64 count = 0;
  std::string name;
  for_each_layer(set, [&](const StoredLayer& layer) {
    if (!layer.quantized) return;
    // Only one expert of a block is tried, since those are nearly all of a large model's layers.
    const size_t experts = layer.name.find(".experts.");
    if (experts != std::string_view::npos && !layer.name.substr(experts).starts_with(".experts.0."))
      return;
    name = layer.name;
    if (exemptions.surely_covers(name) && count++ == 0) first = layer;
  });
  if (!first) return;
  findings.add(
      Code::ignored_quantized_layer, first->location(),
      "{} is quantized{}, but the config exempts it, so loaders take its codes for values; "
      "take its module off the config's list of ignored layers",
      quote(first->weight()), count > 1 ? ", like others" : "");
}

void check_exemptions(const ModelSet& set, Findings& findings) {
  if (!set.description->declared) return;
  const Exemptions exemptions(*set.description);
  if (set.description->quantizes_every_linear)
    check_dense_layers_are_listed(set, exemptions, findings);
  check_tied_head_is_listed(set, exemptions, findings);
  check_quantized_layers_are_not_listed(set, exemptions, findings);
}

void check_quantization_is_declared(const ModelSet& set, Findings& findings) {
  const Description& about = *set.description;
  if (about.declared || about.labels_layers || set.self_describing ||
      !about.config.model.has("model_type"))
    return;
  const auto describes = [&](const auto& entry) {
    return is_quantizer_metadata(entry.first, about.metadata);
  };
  if (std::ranges::any_of(about.metadata, describes)) return;
  const auto scaled = std::ranges::find_if(set.tensors, [](const OutputTensor& tensor) {
    return tensor.main_recipe().has(Role::scale);
  });
  if (scaled == set.tensors.end()) return;
  findings.add(
      Code::undeclared_quantization, {about.config.path, scaled->name},
      "{} is quantized, but the config has no quantization_config, so loaders take its codes "
      "for values; restore that key",
      quote(scaled->name));
}

void check_total_parameters(const ModelSet& set, Findings& findings) {
  const WeightSet& weights = *set.weights;
  if (!weights.total_parameters || weights.extent != WeightSet::Extent::whole ||
      !set.refused.empty() || set.unselected > 0)
    return;
  u64 stored = 0;
  u64 dense = 0;
  for (const StoredTensor* tensor : std::span(weights.tensors).first(weights.own_count))
    stored += tensor->elements();
  for (const OutputTensor& tensor : set.tensors) dense += element_count(tensor.shape);
  // Writers count stored or dense elements, and may omit buffers or count tied weights twice.
  const double stated = *weights.total_parameters;
  if (stated >= 0.9 * static_cast<double>(std::min(stored, dense)) &&
      stated <= 1.1 * static_cast<double>(std::max(stored, dense)))
    return;
  findings.add(Code::total_parameters, {weights.index_path},
               "total_parameters is {:.0f}, but the tensors have {} elements as stored and {} "
               "dense; the index may be outdated",
               stated, stored, dense);
}

}  // namespace

void check_serving(const ModelSet& set, Findings& findings) {
  check_total_parameters(set, findings);
  if (!set.quantized) return;
  check_activation_scales_exist(set, findings);
  check_exemptions(set, findings);
  check_quantization_is_declared(set, findings);
}

void scan_activation_scales(const ModelSet& set, Findings& findings) {
  std::vector<const StoredTensor*> scales = set.dropped;
  if (set.unselected > 0) {
    std::unordered_set<std::string_view> selected;
    for_each_layer(set, [&](const StoredLayer& layer) { selected.insert(layer.name); });
    std::erase_if(scales, [&](const StoredTensor* tensor) {
      return !selected.contains(layer_of_activation_scale(tensor->name).value_or(""));
    });
  }
  check_activation_scales(*set.weights, scales, findings);
}

}  // namespace unquant
