#include "formats/gguf/settings.h"

#include "base/text.h"
#include "formats/descriptors.h"
#include "formats/gguf/original.h"
#include "kernels/floats.h"

namespace unquant::gguf {
namespace {

using Edit = Rule::Edit;

/// GGUF keeps fractions in F32.
bool are_equal_settings(double stated, double value) {
  return stated == value || static_cast<float>(stated) == static_cast<float>(value);
}

bool has_only_ones(const StoredTensor& factors) {
  return factors.dtype == DType::F32 && all_pieces(factors, [](std::span<const u8> piece) {
           for (size_t at = 0; at < piece.size(); at += sizeof(float)) {
             if (load_unaligned<float>(&piece[at]) != 1) return false;
           }
           return true;
         });
}

}  // namespace

std::vector<Finding> GgufSettings::find_mismatches(const GgufLayout& layout) const {
  std::vector<Finding> found;
  const Architecture& stated = find_architecture(config_["model_type"].string());
  if (stated.gguf != &layout) {
    found.push_back(
        find_architecture(stated.text_type).gguf == &layout
            ? mismatch("text_config", config_["text_config"],
                       fmt::format("there is a {} text model, which that object must describe",
                                   quote(layout.name)))
            : mismatch("model_type", config_["model_type"],
                       "the architecture is " + quote(layout.name)));
    found.back().firm = true;
    return found;
  }
  compare_sizes(found);
  compare_rope(found);
  if (const Json& tied = config_["tie_word_embeddings"];
      tied.boolean() == false && !weights_.find(gguf_head))
    found.push_back(
        mismatch("tie_word_embeddings", tied, "there is no 'output.weight' to become the lm_head"));
  return found;
}

u64 GgufSettings::heads(Edit of) const {
  if (const auto stated = integer(heads_key(of))) return static_cast<u64>(*stated);
  const Json& all = config_["num_attention_heads"];
  const Json& count = of == Edit::key_pairs ? config_["num_key_value_heads"].otherwise(all) : all;
  return count.count().value_or(0);
}

std::string GgufSettings::full(std::string_view ending) const {
  return fmt::format("{}.{}", keys_.architecture, ending);
}

/// Without a count of its own, each head has its own keys and values.
const char* GgufSettings::heads_key(Edit of) const {
  const char* own = "attention.head_count_kv";
  return of == Edit::key_pairs && keys_.find(full(own)) ? own : "attention.head_count";
}

std::optional<i64> GgufSettings::integer(std::string_view ending) const {
  const ModelKeys::Value* value = keys_.find(full(ending));
  if (!value) return std::nullopt;
  if (value->integer) return value->integer;
  fail(Code::bad_gguf, {weights_.shards.front().file->path()}, "the key {} is not one number",
       quote(full(ending)));
}

std::optional<double> GgufSettings::number(std::string_view ending) const {
  const ModelKeys::Value* value = keys_.find(full(ending));
  return value ? value->number : std::nullopt;
}

Finding GgufSettings::mismatch(std::string_view key, const Json& stated,
                               const std::string& in_gguf) const {
  return make_finding(Code::like_mismatch, {weights_.config.path},
                      "{} is {}, but in the GGUF {}; give --like the model that it was made from",
                      key, stated.is_null() ? "absent" : stated.text(), in_gguf);
}

void GgufSettings::compare(std::string_view key, const Json& stated, std::optional<double> value,
                           std::string_view what, std::vector<Finding>& found) const {
  if (!value || stated.is_null()) return;
  const std::optional<double> own =
      stated.count() ? static_cast<double>(*stated.count()) : stated.number();
  if (!own || !are_equal_settings(*own, *value))
    found.push_back(
        mismatch(key, stated, fmt::format("{} is {}", what, static_cast<float>(*value))));
}

void GgufSettings::compare_sizes(std::vector<Finding>& found) const {
  for (const auto& [key, ending] : {std::pair{"num_hidden_layers", "block_count"},
                                    {"hidden_size", "embedding_length"},
                                    {"num_attention_heads", heads_key(Edit::query_pairs)},
                                    {"num_key_value_heads", heads_key(Edit::key_pairs)}})
    compare(key, config_[key], integer(ending), full(ending), found);
  for (const auto& [key, ending] : {std::pair{"intermediate_size", "feed_forward_length"},
                                    {"moe_intermediate_size", "expert_feed_forward_length"},
                                    {"num_experts_per_tok", "expert_used_count"},
                                    {"head_dim", "attention.key_length"},
                                    {"rms_norm_eps", "attention.layer_norm_rms_epsilon"}})
    compare(key, config_[key], number(ending), full(ending), found);
  if (const StoredTensor* embedding = weights_.find(gguf_embedding);
      embedding && embedding->rank() > 0) {
    compare("vocab_size", config_["vocab_size"], embedding->value_shape().front(),
            "the embedding's number of rows", found);
  }
}

void GgufSettings::compare_rope(std::vector<Finding>& found) const {
  // transformers 5 gathers these in one object, or in one for each kind of layer.
  const char* key = config_["rope_scaling"].is_set() ? "rope_scaling" : "rope_parameters";
  const Json& rope = config_[key]["full_attention"].otherwise(config_[key]);
  compare("rope_theta", rope["rope_theta"].otherwise(config_["rope_theta"]),
          number("rope.freq_base"), full("rope.freq_base"), found);

  if (!is_one_of(rope["rope_type"].otherwise(rope["type"]).string(), {"", "default"})) {
    return compare(fmt::format("the factor of {}", key), rope["factor"],
                   number("rope.scaling.factor"), full("rope.scaling.factor"), found);
  }
  const ModelKeys::Value* kind = keys_.find(full("rope.scaling.type"));
  if (kind && kind->text.value_or("none") != "none" &&
      number("rope.scaling.factor").value_or(1) > 1)
    found.push_back(mismatch(key, config_[key], "the rope is scaled by " + quote(*kind->text)));
  for (const char* name : {"rope_freqs.weight", "rope_factors_long.weight"}) {
    if (const StoredTensor* factors = weights_.find(name); factors && !has_only_ones(*factors))
      found.push_back(mismatch(key, config_[key], fmt::format("{} scales the rope", quote(name))));
  }
}

}  // namespace unquant::gguf
