#include "formats/gguf/original.h"

#include "architecture/rearranging.h"
#include "base/json.h"
#include "base/json_writer.h"
#include "base/text.h"
#include "checkpoint/config.h"
#include "checkpoint/tokens.h"
#include "schema/table.h"

namespace unquant::gguf {
namespace {

/// For text alone, a rope with sections is the plain one.
std::string without_sections(const Json& rope) {
  const Json trimmed = Json::parse_whole(
      rope.edited([](std::string_view key, const Json& value) -> std::optional<std::string> {
        if (key.starts_with("mrope_")) return std::nullopt;
        return value.string() == "mrope" ? R"("default")" : std::string(value.source());
      }));
  return trimmed.on_one_line();
}

void check_special_tokens(const WeightSet& set, const SideFiles& files, Findings& findings) {
  if (set.keys.token_ends.empty()) return;
  for (const AddedToken& token : added_tokens(files)) {
    const auto own = set.keys.token(token.id);
    if (!token.special || !own || *own == token.text) continue;
    findings.add(Code::like_mismatch, {set.config.path},
                 "its tokenizer's token {} is {}, but in the GGUF it is {}; give --like the model "
                 "that it was made from",
                 token.id, quote(token.text), quote(*own));
  }
}

/// Converters spell a few tokens in their own way, so only a wide difference counts.
void check_vocabulary(const WeightSet& set, const SideFiles& files, Findings& findings) {
  if (set.keys.token_ends.empty()) return;
  u64 compared = 0;
  u64 different = 0;
  for_each_token(files, [&](const Token& token) {
    const auto own = set.keys.token(token.id);
    compared += own ? 1 : 0;
    different += own && *own != token.text ? 1 : 0;
  });
  if (2 * different <= compared) return;
  findings.add(Code::like_mismatch, {set.config.path},
               "{} of its tokenizer's {} tokens are not those of the GGUF; give --like the model "
               "that it was made from",
               different, compared);
}

void add_chat_templates(const ModelKeys& keys, SideFiles& files) {
  constexpr std::string_view named = "tokenizer.chat_template.";
  for (const auto& [key, value] : keys.values) {
    if (value.text && (key + ".").starts_with(named))
      files.add_chat_template(key.size() < named.size() ? "default" : key.substr(named.size()),
                              *value.text);
  }
}

void fit_original_config(WeightSet& set, SideFiles& files) {
  const Path name = "config.json";
  const auto adopt = [&] {
    set.config.model = Json::parse(edit_config(files.json(name), {}), set.config.path);
  };
  if (auto own = text_model_config(set)) files.set_text(name, std::move(*own));
  adopt();
  // Some loaders go by the flag, and would pass over a head that the fine-tuning has trained.
  if (!set.find(gguf_head) || !ties_head(set.config.model)) return;
  files.set_member(name, "tie_word_embeddings", "false");
  adopt();
}

void fit_original_tokenizer(const WeightSet& set, SideFiles& files, Findings& findings) {
  const ModelKeys& keys = set.keys;
  check_special_tokens(set, files, findings);
  check_vocabulary(set, files, findings);
  if (!files.has_chat_template()) add_chat_templates(keys, files);
  for (const char* key : {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"}) {
    if (const auto id = keys.integer(key); id >= 0) add_end_token(files, static_cast<u64>(*id));
  }
}

}  // namespace

/// A vision tower is in a GGUF file of its own, so the result is the text model.
std::optional<std::string> text_model_config(const WeightSet& set) {
  const Json& whole = set.config.model;
  const Architecture& outer = find_architecture(whole["model_type"].string());
  const Json& inner =
      outer.has_mrope ? whole["text_config"].otherwise(whole) : whole["text_config"];
  const GgufLayout* layout = outer.gguf;
  if (outer.text_type.empty() || layout != find_layout(set) || !inner.is_object())
    return std::nullopt;
  const Architecture& own = find_architecture(inner["model_type"].string());
  const Architecture& architecture = own.gguf == layout && !own.text_type.empty() ? own : outer;

  std::vector<std::string> last_lines;
  const auto line = [](std::string_view key, std::string_view value) {
    JsonWriter quoted;
    quoted.value(key);
    return fmt::format("  {}: {}", quoted.take(), value);
  };
  std::set<std::string_view> changed;
  const auto change = [&](std::string_view key, std::string_view value) {
    changed.insert(key);
    last_lines.push_back(line(key, value));
  };
  const auto inherit = [&](std::string_view key) {
    if (inner[key].is_null() && !whole[key].is_null()) change(key, whole[key].on_one_line());
  };
  for (const char* key : {"dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id"})
    inherit(key);
  if (inner["model_type"].is_null() || outer.has_mrope)
    change("model_type", fmt::format(R"("{}")", architecture.text_type));
  change("architectures", fmt::format(R"(["{}"])", architecture.text_class));
  const StoredTensor* embedding = set.find(gguf_embedding);
  if (!layout->trims_vocabulary) {
    inherit("tie_word_embeddings");
  } else if (embedding && embedding->rank() == 2) {
    change("vocab_size", std::to_string(embedding->shape[0]));
  }
  if (outer.has_mrope) {
    changed.insert("vision_config");
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (inner[key].is_object()) change(key, without_sections(inner[key]));
    }
    // The router of the class with towers always normalizes, and that of the other must be told to.
    if (outer.experts) change("norm_topk_prob", "true");
  }

  std::string lines;
  for (const Json::Member* member : inner.members_in_order()) {
    if (!changed.contains(member->first))
      lines += line(member->first, member->second.on_one_line()) + ",\n";
  }
  return fmt::format("{{\n{}{}\n}}\n", lines, join(last_lines, ",\n"));
}

const GgufLayout* find_layout(const WeightSet& set) {
  // Several layouts may have one name, as those of Llama and Mixtral do.
  const GgufLayout* stated = find_architecture(set.config.model["model_type"].string()).gguf;
  if (stated && stated->has_name(set.keys.architecture)) return stated;
  const auto knows_experts = [](const GgufLayout* layout) {
    return match_rule(layout->in_layers, "ffn_down_exps.weight", {}).has_value();
  };
  const bool has_experts = std::ranges::any_of(set.tensors, [](const StoredTensor* tensor) {
    return tensor->name.ends_with("ffn_down_exps.weight");
  });
  const GgufLayout* found = nullptr;
  for (const Architecture& architecture : architectures()) {
    if (architecture.gguf && architecture.gguf->has_name(set.keys.architecture) &&
        (!found || (has_experts && !knows_experts(found))))
      found = architecture.gguf;
  }
  return found;
}

void fit_original(WeightSet& set, SideFiles& files, Findings& findings) {
  fit_original_config(set, files);
  if (findings.policy().judges_loading()) fit_original_tokenizer(set, files, findings);
}

}  // namespace unquant::gguf
