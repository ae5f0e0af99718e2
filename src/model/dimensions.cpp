#include "model/dimensions.h"

#include <fmt/format.h>

#include <algorithm>

#include "architecture/names.h"

namespace unquant {
namespace {

bool is_width_key(std::string_view key) {
  return is_one_of(key, {"hidden_size", "d_model", "n_embd"});
}

bool is_embedding_name(std::string_view name) {
  if (!name.ends_with(".weight")) return false;
  return is_one_of(last_component(without_leaf(name)),
                   {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings",
                    "token_embedding", "shared", "embeddings"}) &&
         !is_side_name(name) && std::ranges::none_of(split(name, '.'), is_digits);
}

Finding shape_finding(const OutputTensor& tensor, const Dimensions::Counts& stated) {
  return make_finding(Code::config_shape, tensor.location(),
                      "{}, but {} is {}, so loaders fail or fill it at random; use the config "
                      "that belongs to these weights",
                      counts_text(stated), quote(tensor.name), shape_text(tensor.shape));
}

void check_vocabulary(const Embeddings& embeddings, const Dimensions& dimensions,
                      std::vector<Finding>& findings) {
  const auto stated = Dimensions::counts_in(dimensions.text, {"vocab_size"});
  if (stated.empty()) return;
  const auto sizes = dimensions.counts_anywhere(
      [](auto key) { return key == "embedding_size" || contains(key, "vocab_size"); });
  const bool padded = dimensions.top["auto_map"].is_set() || dimensions.has_anywhere([](auto key) {
    return contains_any(key, {"pad_vocab", "divisible", "additional_vocab"});
  });
  const auto check = [&](const std::vector<OutputTensor>& tensors, bool may_be_longer) {
    const auto is_right = [&](const OutputTensor& tensor) {
      if (tensor.shape.size() != 2) return false;
      return has_value(sizes, tensor.shape[0]) ||
             (tensor.shape[0] > stated.front().value && (may_be_longer || tensor.quantized()));
    };
    if (!tensors.empty() && std::ranges::none_of(tensors, is_right))
      findings.push_back(shape_finding(tensors.front(), stated));
  };
  check(embeddings.heads, padded);
  // Some models embed tokens, such as an image's, that they never predict.
  check(embeddings.inputs, padded || !embeddings.heads.empty());
}

void check_width(const Embeddings& embeddings, const Dimensions& dimensions,
                 std::vector<Finding>& findings) {
  const auto stated = dimensions.widths();
  if (stated.empty() || embeddings.inputs.empty()) return;
  const auto widths = dimensions.counts_anywhere([](auto key) {
    return is_width_key(key) || (contains(key, "emb") && !contains(key, "position"));
  });
  const auto is_right = [&](const OutputTensor& tensor) {
    return !tensor.shape.empty() && has_value(widths, tensor.shape.back());
  };
  if (std::ranges::none_of(embeddings.inputs, is_right))
    findings.push_back(shape_finding(embeddings.inputs.front(), stated));
}

}  // namespace

bool counts_experts(std::string_view key) {
  return is_one_of(key,
                   {"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"});
}

Dimensions::Dimensions(const Json& config)
    : top(config), text(config["text_config"].is_object() ? config["text_config"] : config) {
  gather(config);
}

void Dimensions::gather(const Json& level) {
  for (const Json::Member& member : level.members()) {
    if (member.first.starts_with("quantization") || member.first == "compression_config") continue;
    members_.push_back(&member);
    gather(member.second);
  }
}

Dimensions::Counts Dimensions::counts_in(const Json& level, Words keys) {
  Counts counts;
  for (const std::string_view key : keys) {
    if (const auto value = level[key].count()) counts.push_back({key, *value});
  }
  return counts;
}

Dimensions::Counts Dimensions::counts_anywhere(const KeyTest& test) const {
  Counts counts;
  for (const Json::Member* member : members_) {
    const auto value = member->second.count();
    if (value && test(member->first)) counts.push_back({member->first, *value});
  }
  return counts;
}

bool Dimensions::has_anywhere(const KeyTest& test) const {
  return std::ranges::any_of(members_,
                             [&](const Json::Member* member) { return test(member->first); });
}

Dimensions::Counts Dimensions::widths() const {
  Counts counts;
  for (const auto& [key, value] : text.members()) {
    if (is_width_key(key) && value.count()) counts.push_back({key, *value.count()});
  }
  return counts;
}

bool Dimensions::predicts_ahead() const {
  return !counts_anywhere([](auto key) { return contains_any(key, {"nextn", "mtp"}); }).empty();
}

Dimensions::Counts Dimensions::expert_counts() const {
  const bool varies = std::ranges::any_of(members_, [&](const Json::Member* member) {
    return member->second.is_array() &&
           (counts_experts(member->first) || member->first == "moe_intermediate_size");
  });
  return varies ? Counts() : counts_anywhere(counts_experts);
}

Dimensions::Counts Dimensions::text_expert_counts() const {
  const Counts all = expert_counts();
  Counts own = all;
  std::erase_if(own, [&](const Count& count) { return text[count.key].count() != count.value; });
  return own.empty() ? all : own;
}

bool has_value(const Dimensions::Counts& counts, u64 value) {
  return std::ranges::count(counts, value, &Dimensions::Count::value) > 0;
}

std::string counts_text(const Dimensions::Counts& counts) {
  std::vector<std::string> parts;
  for (const auto& [key, value] : counts) parts.push_back(fmt::format("{} is {}", key, value));
  return join(parts, " and ");
}

bool generates_text(std::string_view class_name) {
  return ends_with_any(class_name, {"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"});
}

bool is_side_name(std::string_view name) {
  return contains_any(name, {"vis", "image", "audio", "speech", "depth", "mtp"});
}

bool is_head_name(std::string_view name) { return ends_with_components(name, "lm_head.weight"); }

Embeddings guess_embeddings(std::span<const OutputTensor> tensors, const Dimensions& dimensions) {
  Embeddings found;
  for (const OutputTensor& tensor : tensors) {
    // Skip projections early, since they are nearly all of a large model's tensors.
    if (tensor.name.ends_with("proj.weight")) continue;
    if (is_head_name(tensor.name)) found.heads.push_back(tensor);
    if (is_embedding_name(tensor.name)) found.inputs.push_back(tensor);
  }
  found.are_tied =
      dimensions.flag("tie_word_embeddings") && found.heads.size() == 1 && found.inputs.size() == 1;
  return found;
}

void check_embeddings(const Embeddings& embeddings, const Dimensions& dimensions,
                      std::vector<Finding>& findings) {
  check_vocabulary(embeddings, dimensions, findings);
  check_width(embeddings, dimensions, findings);
  if (!embeddings.are_tied) return;
  const OutputTensor& head = embeddings.heads.front();
  const OutputTensor& input = embeddings.inputs.front();
  if (head.shape == input.shape) return;
  findings.push_back(make_finding(
      Code::tied_head, head.location(),
      "tie_word_embeddings is true, but {} is {} and {} is {}; set that key to false",
      quote(head.name), shape_text(head.shape), quote(input.name), shape_text(input.shape)));
}

}  // namespace unquant
