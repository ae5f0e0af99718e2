#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "architecture/architecture.h"
#include "architecture/names.h"
#include "architecture/rearranging.h"
#include "base/text.h"
#include "checkpoint/weight_set.h"
#include "formats/descriptors.h"
#include "formats/gguf/original.h"
#include "tensor/constant.h"
#include "tensor/output_tensor.h"

namespace unquant::gguf {
namespace {

/// GGUF keeps fractions in F32.
bool are_equal_settings(double stated, double value) {
  return stated == value || static_cast<float>(stated) == static_cast<float>(value);
}

/// The settings that a GGUF file and the config of its original (--like) both state.
///
/// The output takes that config. A similar model's would fit the tensors, and still compute
/// something else, so every setting that both sides state must agree.
class GgufSettings {
 public:
  GgufSettings(const WeightSet& weights, bool is_reference)
      : weights_(weights),
        keys_(weights.keys),
        config_(weights.config.model),
        is_reference_(is_reference) {}

  std::vector<Finding> find_mismatches(const GgufLayout& layout) {
    if (is_reference_ && !config_.has("model_type")) return {};
    if (has_same_architecture(layout)) {
      compare_sizes(layout);
      compare_activation(layout);
      if (!is_reference_) compare_what_training_may_change();
    }
    return std::move(mismatches_);
  }

  HeadCounts heads() const {
    // Where layers differ, the key is a list.
    const auto either = [&](std::string_view ending, const Json& stated) {
      const i64 own = keys_.integer(full(ending)).value_or(0);
      return own > 0 ? static_cast<u64>(own) : stated.count().value_or(0);
    };
    const Json& all = config_["num_attention_heads"];
    return {either("attention.head_count", all),
            either(key_heads_key(), config_["num_key_value_heads"].otherwise(all)),
            either("ssm.time_step_rank", config_["linear_num_value_heads"]),
            either("ssm.group_count", config_["linear_num_key_heads"]),
            either("ssm.state_size", config_["linear_key_head_dim"])};
  }

  /// The number of the first block that predicts further tokens, or of all blocks.
  std::optional<i64> main_layers() const {
    const auto blocks = integer("block_count");
    if (!blocks || *blocks < 0) return blocks;
    return *blocks - std::clamp<i64>(integer("nextn_predict_layers").value_or(0), 0, *blocks);
  }

 private:
  std::string full(std::string_view ending) const {
    return fmt::format("{}.{}", keys_.architecture, ending);
  }

  /// Without a count of its own, each head has its own keys and values.
  const char* key_heads_key() const {
    const char* own = "attention.head_count_kv";
    return keys_.find(full(own)) ? own : "attention.head_count";
  }

  std::optional<i64> integer(std::string_view ending) const {
    const ModelKeys::Value* value = keys_.find(full(ending));
    if (!value) return std::nullopt;
    if (value->integer) return value->integer;
    fail(Code::bad_gguf, {weights_.shards.front().file->path()}, "the key {} is not one number",
         quote(full(ending)));
  }

  std::optional<double> number(std::string_view ending) const {
    const ModelKeys::Value* value = keys_.find(full(ending));
    return value ? value->number : std::nullopt;
  }

  void report(std::string_view key, const Json& stated, const std::string& in_gguf) {
    mismatches_.push_back(make_finding(
        Code::like_mismatch, {weights_.config.path}, "{} is {}, but in the GGUF {}; give --like {}",
        key, stated.is_null() ? "absent" : stated.text(), in_gguf,
        is_reference_ ? "a GGUF of this model's base" : "the model that it was made from"));
  }

  bool has_same_architecture(const GgufLayout& layout) {
    const std::string_view type = config_["model_type"].string();
    const Architecture& stated = find_architecture(type);
    const std::string name = quote(keys_.architecture);
    if (stated.gguf != &layout) {
      report("model_type", config_["model_type"], "the architecture is " + name);
    } else if (!is_one_of(stated.text_type, {"", type})) {
      report("text_config", config_["text_config"],
             fmt::format("there is a {} text model, which that object must describe", name));
    } else {
      return true;
    }
    mismatches_.back().firm = true;
    return false;
  }

  /// No key states the activation, because llama.cpp has one for each architecture.
  void compare_activation(const GgufLayout& layout) {
    const char* key = layout.has_gelu ? "hidden_activation" : "hidden_act";
    const std::string_view name = config_[key].string();
    const bool is_same =
        layout.has_gelu ? name.starts_with("gelu") : is_one_of(name, {"silu", "swish"});
    if (name.empty() || is_same) return;
    report(key, config_[key],
           layout.has_gelu ? "the activation is GELU" : "the activation is SiLU");
  }

  void compare_what_training_may_change() {
    if (const StoredTensor* embedding = weights_.find(gguf_embedding);
        embedding && embedding->rank() > 0) {
      compare("vocab_size", config_["vocab_size"], embedding->value_shape().front(),
              "the embedding's number of rows");
    }
    compare_rope();
    const Json& tied = config_["tie_word_embeddings"];
    if (tied.boolean() == false && !weights_.find(gguf_head))
      report("tie_word_embeddings", tied, "there is no 'output.weight' to become the lm_head");
  }

  void compare(std::string_view key, const Json& stated, std::optional<double> value,
               std::string_view what) {
    if (!value || stated.is_null() || stated.is_array()) return;
    const std::optional<double> own =
        stated.count() ? static_cast<double>(*stated.count()) : stated.number();
    if (!own || !are_equal_settings(*own, *value))
      report(key, stated, fmt::format("{} is {}", what, static_cast<float>(*value)));
  }

  /// Compares a setting with the GGUF's key that has this ending.
  void compare(std::string_view key, const Json& stated, std::string_view ending) {
    compare(key, stated, number(ending), full(ending));
  }

  void compare_sizes(const GgufLayout& layout) {
    compare("num_hidden_layers", config_["num_hidden_layers"], main_layers(), full("block_count"));
    for (const auto& [key, ending] : {std::pair{"hidden_size", "embedding_length"},
                                      {"num_attention_heads", "attention.head_count"},
                                      {"num_key_value_heads", key_heads_key()},
                                      {"intermediate_size", "feed_forward_length"},
                                      {"moe_intermediate_size", "expert_feed_forward_length"},
                                      {"num_experts_per_tok", "expert_used_count"},
                                      {"head_dim", "attention.key_length"},
                                      {"linear_num_value_heads", "ssm.time_step_rank"},
                                      {"linear_num_key_heads", "ssm.group_count"},
                                      {"linear_key_head_dim", "ssm.state_size"},
                                      {"embedding_multiplier", "embedding_scale"},
                                      {"residual_multiplier", "residual_scale"},
                                      {"attention_multiplier", "attention.scale"},
                                      {"logits_scaling", "logit_scale"},
                                      {"attn_logit_softcapping", "attn_logit_softcapping"},
                                      {"final_logit_softcapping", "final_logit_softcapping"},
                                      {"routed_scaling_factor", "expert_weights_scale"},
                                      {"n_group", "expert_group_count"},
                                      {"topk_group", "expert_group_used_count"},
                                      {"norm_eps", "attention.layer_norm_rms_epsilon"},
                                      {"rms_norm_eps", "attention.layer_norm_rms_epsilon"}}) {
      if (!is_among(key, layout.uncompared)) compare(key, config_[key], ending);
    }
    if (const auto normalizes = config_["norm_topk_prob"].boolean())
      compare("norm_topk_prob", Json(*normalizes ? 1.0 : 0.0), "expert_weights_norm");

    const Rope rope(config_);
    compare("llama_4_scaling_beta", rope["llama_4_scaling_beta"], "attention.temperature_scale");
    const auto share = rope["partial_rotary_factor"].number();
    const u64 heads = config_["num_attention_heads"].count().value_or(1);
    const u64 head_size =
        config_["head_dim"].count().value_or(config_["hidden_size"].count().value_or(0) / heads);
    if (share && head_size > 0 && !is_among("head_dim", layout.uncompared)) {
      compare("the part of a head that partial_rotary_factor rotates",
              Json(std::floor(*share * static_cast<double>(head_size))), "rope.dimension_count");
    }
  }

  void compare_rope() {
    const Rope rope(config_);
    const char* key = rope.key;
    compare("rope_theta", rope["rope_theta"], "rope.freq_base");

    if (!is_one_of(rope.type(), {"", "default"})) {
      return compare(fmt::format("the factor of {}", key), rope["factor"], "rope.scaling.factor");
    }
    const ModelKeys::Value* kind = keys_.find(full("rope.scaling.type"));
    if (kind && kind->text.value_or("none") != "none" &&
        number("rope.scaling.factor").value_or(1) > 1)
      report(key, config_[key], "the rope is scaled by " + quote(*kind->text));
    for (const char* name : {"rope_freqs.weight", "rope_factors_long.weight"}) {
      const StoredTensor* factors = weights_.find(name);
      if (factors && (factors->dtype != DType::F32 || !all_ones(*factors)))
        report(key, config_[key], fmt::format("{} scales the rope", quote(name)));
    }
  }

  const WeightSet& weights_;
  const ModelKeys& keys_;
  const Json& config_;
  bool is_reference_;  // Of `quantize`, whose output takes its rope, head and vocabulary elsewhere.
  std::vector<Finding> mismatches_;
};

/// Tensors that the converter writes either as one or apart, and a part of each.
constexpr std::pair<std::string_view, std::string_view> fused_forms[]{
    {"attn_qkv", "attn_q"},
    {"attn_qkv", "attn_k"},
    {"attn_qkv", "attn_v"},
    {"ffn_gate_up_exps", "ffn_gate_exps"},
    {"ffn_gate_up_exps", "ffn_up_exps"}};

class GgufModel {
 public:
  GgufModel(Recognition& found, const WeightSet& weights, const FindTensor& tuned)
      : found_(found), weights_(weights), tuned_(tuned), settings_(weights, tuned != nullptr) {}

  /// Returns what is wrong. Unless all of that is allowed, it has changed nothing.
  std::vector<Finding> restore(const Policy& policy) {
    const std::string& name = weights_.keys.architecture;
    const GgufLayout* known = find_layout(weights_);
    if (!weights_.has_original) {
      if (std::ranges::none_of(weights_.tensors, weights_.container->has_foreign_name)) return {};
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

    std::vector<std::string> strangers;
    for (const OutputTensor& tensor : found_.tensors) {
      if (const auto part = unfused_twin(tensor.name))
        return foreign(fmt::format("it has both {} and {}", quote(tensor.name), quote(*part)));
      if (!is_fused_attention(*known, tensor.name) && !match_name(*known, tensor.name))
        strangers.push_back(quote(tensor.name));
    }
    if (!strangers.empty()) {
      return foreign(fmt::format("--like knows no place in a {} model for {}", quote(name),
                                 first_few(strangers)));
    }
    std::vector<Finding> faults = settings_.find_mismatches(*known);
    if (faults.empty() || (policy.allows(Code::like_mismatch) && !faults.front().firm))
      replace_tensors(*known);
    return faults;
  }

 private:
  std::optional<RuleMatch> match_name(const GgufLayout& layout, std::string_view name) const {
    const auto layer = split_at_number(name);
    if (!layer || layer->before != "blk") return match_rule(layout.outer, name, {});
    const auto main_layers = static_cast<u64>(settings_.main_layers().value_or(-1));
    if (layout.predicting.empty() || layer->number < main_layers)
      return match_in_layer(layout, layer->after, fmt::format("model.layers.{}.", layer->number));
    if (auto match = match_rule(layout.predicting, layer->after, "mtp.")) return match;
    return match_in_layer(layout, layer->after,
                          fmt::format("mtp.layers.{}.", layer->number - main_layers));
  }

  std::optional<RuleMatch> match_in_layer(const GgufLayout& layout, std::string_view name,
                                          const std::string& layer) const {
    auto match = match_rule(layout.in_layers, name, layer);
    if (!tuned_ || !match || !contains(match->name, "*")) return match;
    const OutputTensor* gate_up = tuned_(layer + "mlp.experts.gate_up_proj");
    const OutputTensor* down = tuned_(layer + "mlp.experts.down_proj");
    if (!gate_up || !down || gate_up->shape.size() != 3 || down->shape.size() != 3) return match;
    // One stack alone may be square. But [2I, H] with [H, I] is never also [H, 2I] with [I, H].
    const bool transposed =
        gate_up->shape[1] != 2 * down->shape[2] || gate_up->shape[2] != down->shape[1];
    return match_rule(stacked_expert_rules(transposed), name, layer);
  }

  /// The converter multiplies Gemma 4's factor for each expert into the scales of NVFP4 experts.
  void add_absorbed_factors(const GgufLayout& layout, const OutputTensor& experts,
                            Rearranger& rearranger) const {
    const std::string name = std::string(module_of(experts.name)) + "scale";
    const auto match = match_name(layout, name);
    static const Constant ones(1, u64{1} << 32);
    if (match && experts.main_recipe().has(Role::scale) && experts.shape.size() == 3)
      rearranger.add(slice_of(OutputTensor(ones.tensor()), 0, {experts.shape.front()}), *match);
  }

  /// The name of a tensor in the same module and with the same last component.
  static std::string beside(std::string_view name, std::string_view module) {
    const std::string_view own = without_leaf(name);
    return fmt::format("{}{}{}", module_of(own), module, name.substr(own.size()));
  }

  std::optional<std::string> unfused_twin(const std::string& name) const {
    for (const auto& [fused, part] : fused_forms) {
      if (name == beside(name, fused) && weights_.find(beside(name, part)))
        return beside(name, part);
    }
    return std::nullopt;
  }

  /// The same name also stands for Phi-3's own fused layer, and for that of linear attention.
  bool is_fused_attention(const GgufLayout& layout, const std::string& name) const {
    if (name != beside(name, "attn_qkv") || !match_name(layout, beside(name, "attn_q")))
      return false;
    const auto own = match_name(layout, name);
    const std::string decays = name.substr(0, name.rfind("attn_qkv")) + "ssm_a";
    return !own || (own->rule->edit == Rule::Edit::last_value_rows && !weights_.find(decays));
  }

  void replace_tensors(const GgufLayout& layout) {
    const HeadCounts heads = settings_.heads();
    Rearranger rearranger(heads);
    for (const OutputTensor& tensor : found_.tensors) {
      if (!rearranger.faults.empty()) break;
      if (!is_fused_attention(layout, tensor.name)) {
        rearranger.add(tensor, *match_name(layout, tensor.name));
        if (tensor.name.ends_with("ffn_down_exps.weight"))
          add_absorbed_factors(layout, tensor, rearranger);
        continue;
      }
      const auto parts =
          cut_attention(tensor, heads.queries * (layout.gates_queries ? 2 : 1), heads.keys);
      for (size_t i = 0; i < parts.size(); ++i)
        rearranger.add(parts[i], *match_name(layout, beside(tensor.name, fused_forms[i].second)));
    }
    rearranger.finish();
    if (!rearranger.faults.empty()) throw Error(rearranger.faults.front().finding);
    found_.tensors = std::move(rearranger.tensors);
    std::ranges::copy(rearranger.dropped, std::back_inserter(found_.dropped));
  }

  std::string unknown_architecture() const {
    std::set<std::string_view> names;
    for (const Architecture& each : architectures()) {
      if (each.gguf) names.insert(each.gguf->names.begin(), each.gguf->names.end());
    }
    const std::string& name = weights_.keys.architecture;
    return fmt::format("its architecture is {}, and --like knows only {}",
                       name.empty() ? "not stated" : quote(name), fmt::join(names, ", "));
  }

  std::vector<Finding> foreign(const std::string& reason) const {
    const char* advice = !tuned_ ? "--allow foreign-names keeps the stored names and rows"
                         : weights_.keys.architecture == "clip"
                             ? "it is a vision tower, so give --like the language model's file"
                             : "llama.cpp's converter can write it";
    return {make_finding(Code::foreign_names, {weights_.shards.front().file->path()}, "{}; {}",
                         reason, advice)};
  }

  Recognition& found_;
  const WeightSet& weights_;
  const FindTensor& tuned_;
  GgufSettings settings_;
};

}  // namespace

void restore_tensors(Recognition& found, const WeightSet& weights, const Policy& policy,
                     const FindTensor& tuned) {
  std::vector<Finding> reasons;
  try {
    reasons = GgufModel(found, weights, tuned).restore(policy);
  } catch (const Error& error) {
    reasons = {error.finding()};
  }
  std::ranges::move(reasons, std::back_inserter(found.findings));
  std::ranges::move(find_name_clashes(found.tensors), std::back_inserter(found.findings));
}

}  // namespace unquant::gguf
