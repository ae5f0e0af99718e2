#include "formats/gguf/fine_tune.h"

#include <cmath>
#include <numbers>

#include "base/text.h"
#include "checkpoint/tokens.h"
#include "formats/gguf/original.h"

namespace unquant::gguf {
namespace {

constexpr std::string_view template_key = "tokenizer.chat_template";

u32 as_key_value(u64 count) { return static_cast<u32>(std::min<u64>(count, UINT32_MAX)); }

void follow_templates(GgufKeys& keys, const SideFiles& files) {
  std::map<std::string, std::string> templates = files.chat_templates();
  std::erase_if(templates, [](const auto& entry) { return entry.second.empty(); });
  if (templates.empty()) return;
  // The reference's named templates were written to go with its default one.
  keys.remove_if(
      [](std::string_view key) { return key.starts_with(template_key) && key != template_key; });
  std::vector<std::string> names;
  for (const auto& [name, text] : templates) {
    std::string word = name;
    std::ranges::replace_if(
        word, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
    if (name != "default") names.push_back(word);
    keys.set(
        name == "default" ? std::string(template_key) : fmt::format("{}.{}", template_key, word),
        text);
  }
  if (!names.empty()) keys.set("tokenizer.chat_templates", names);
}

std::optional<u64> id_in(const ModelKeys& keys, std::string_view text) {
  for (u64 id = 0; id < keys.token_ends.size(); ++id) {
    if (keys.token(id) == text) return id;
  }
  return std::nullopt;
}

/// transformers stops at the ids of the generation settings, even if the tokenizer's `end` is not
/// among them. llama.cpp stops at the token that ends a turn as well.
void follow_other_end(GgufKeys& keys, const SideFiles& files, u64 end, u64 count) {
  constexpr std::string_view key = "tokenizer.ggml.eot_token_id";
  const std::vector<u64> stops = token_ids_in(files.json("generation_config.json")["eos_token_id"]);
  if (!stops.empty() && std::ranges::count(stops, end) == 0 && stops.front() < count &&
      !keys.has(key))
    keys.set(key, as_key_value(stops.front()));
}

void follow_special_tokens(GgufKeys& keys, const WeightSet& reference, const SideFiles& files,
                           Findings& findings) {
  const u64 count = reference.keys.token_ends.size();
  if (count == 0) return;
  for (const char* kind : {"bos", "eos"}) {
    const std::string setting = fmt::format("add_{}_token", kind);
    const std::string key = "tokenizer.ggml." + setting;
    // Like llama.cpp's converter, this adds no key for a token that nothing mentions.
    if (const auto adds = adds_special_token(files, kind);
        adds && (*adds || keys.has(key) || files.json("tokenizer_config.json").has(setting)))
      keys.set_flag(key, *adds);
  }
  for (const auto& [kind, word] : {std::pair("bos", "bos"), {"eos", "eos"}, {"pad", "padding"}}) {
    const std::string text = special_token(files, fmt::format("{}_token", kind));
    std::optional<u64> id;
    if (!text.empty()) id = id_in(reference.keys, text);
    if (!text.empty() && !id) id = token_id(files, text);
    if (const auto stated = reference.config.model[fmt::format("{}_token_id", kind)].number();
        !id && stated >= 0)
      id = static_cast<u64>(std::min(*stated, 0x1p62));
    if (id && *id < count) {
      keys.set(fmt::format("tokenizer.ggml.{}_token_id", word), as_key_value(*id));
      if (word == std::string_view("eos")) follow_other_end(keys, files, *id, count);
    } else if (id && word == std::string_view("eos")) {
      findings.add(Code::like_mismatch, {reference.config.path},
                   "its end token is {}, but the GGUF has only {}", *id, count_of(count, "token"));
    }
  }
}

void follow_config(GgufKeys& keys, const WeightSet& reference, Findings& findings) {
  const Json& config = reference.config.model;
  const Rope rope(config);
  const auto full = [&](std::string_view ending) {
    return fmt::format("{}.{}", reference.keys.architecture, ending);
  };
  const auto set_number = [&](std::string_view ending, std::optional<double> number) {
    if (number) keys.set(full(ending), static_cast<float>(*number));
  };
  const auto set_count = [&](std::string_view ending, std::optional<u64> count) {
    if (count) keys.set(full(ending), as_key_value(*count));
  };
  const Json& context = config["max_position_embeddings"];
  const Json& original = rope["original_max_position_embeddings"].otherwise(context);
  set_count("context_length", context.count());
  set_number("rope.freq_base", rope["rope_theta"].number());
  if (keys.has(full("attention.sliding_window")))
    set_count("attention.sliding_window", config["sliding_window"].count());
  set_number("final_logit_softcapping", config["final_logit_softcapping"].number());
  if (keys.has(full("rope.freq_base_swa"))) {
    set_number("rope.freq_base_swa", config[rope.key]["sliding_attention"]["rope_theta"]
                                         .otherwise(config["rope_local_base_freq"])
                                         .number());
  }
  // transformers saves any scaling, so in a config that it wrote, silence means none.
  if (!config.has("rope_scaling") && !config.has("rope_parameters") &&
      !config.has("transformers_version"))
    return;

  const std::string_view type = rope.type();
  const double stretch = context.number().value_or(1) / original.number().value_or(1);
  if (rope.own.has("long_factor")) {
    set_count("rope.scaling.original_context_length", original.count());
    const double usual =
        stretch > 1 ? std::sqrt(1 + std::log(stretch) / std::log(original.number().value_or(2)))
                    : 1;
    return set_number("rope.scaling.attn_factor",
                      rope["attention_factor"].number().value_or(usual));
  }
  const ModelKeys::Value* old_type = reference.keys.find(full("rope.scaling.type"));
  if (old_type && old_type->text != type)
    keys.remove_if([&](std::string_view key) { return key.starts_with(full("rope.scaling.")); });
  // Two of these are in tensors, and a dynamic rope is the plain one within the context length.
  if (is_one_of(type, {"", "default", "mrope", "dynamic", "llama3", "proportional"})) return;
  // The converter writes `mscale_all_dim` whole or as a tenth, depending on the architecture.
  const ModelKeys::Value* multiplier =
      reference.keys.find(full("rope.scaling.yarn_log_multiplier"));
  const auto is_stated = [&](double share) {
    return multiplier &&
           multiplier->number ==
               static_cast<float>(share * rope["mscale_all_dim"].number().value_or(0));
  };
  if (!is_one_of(type, {"linear", "yarn"}) ||
      (rope["mscale_all_dim"].is_set() && !is_stated(1) && !is_stated(0.1))) {
    findings.add(Code::like_mismatch, {reference.config.path},
                 "its rope is scaled by {} in a way that the GGUF's keys cannot be made to state",
                 quote(type));
    return;
  }
  keys.set(full("rope.scaling.type"), type);
  set_number("rope.scaling.factor", rope["factor"].number().value_or(stretch));
  if (type != "yarn") return;
  set_count("rope.scaling.original_context_length", original.count());
  for (const auto& [setting, ending] :
       {std::pair("attention_factor", "rope.scaling.yarn_attn_factor"),
        {"beta_fast", "rope.scaling.yarn_beta_fast"},
        {"beta_slow", "rope.scaling.yarn_beta_slow"}}) {
    // A config that has no such setting means the default, and so does a file with no such key.
    const std::string unwanted = rope[setting].number() ? "" : full(ending);
    keys.remove_if([&](std::string_view key) { return key == unwanted; });
    set_number(ending, rope[setting].number());
  }
}

/// Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between.
std::vector<float> llama3_factors(const Rope& rope, u64 count) {
  const double theta = rope["rope_theta"].number().value_or(10'000);
  const double factor = rope["factor"].number().value_or(8);
  const double low = rope["low_freq_factor"].number().value_or(1);
  const double high = rope["high_freq_factor"].number().value_or(4);
  const double length = rope["original_max_position_embeddings"].number().value_or(8192);
  std::vector<float> factors(count);
  for (u64 i = 0; i < count; ++i) {
    const double waves =
        length / (2 * std::numbers::pi *
                  std::pow(theta, static_cast<double>(i) / static_cast<double>(count)));
    const double blend = waves <= low ? 0 : waves >= high ? 1 : (waves - low) / (high - low);
    factors[i] = static_cast<float>(1 / ((1 - blend) / factor + blend));
  }
  return factors;
}

/// Gemma 4 rotates only the first pairs of a head. The others are slowed to a standstill.
std::vector<float> proportional_factors(const Rope& rope, u64 count) {
  const double share = std::clamp(rope["partial_rotary_factor"].number().value_or(1), 0.0, 1.0);
  std::vector<float> factors(static_cast<u64>(share * static_cast<double>(count)), 1);
  factors.resize(count, 1e30F);
  return factors;
}

std::vector<float> listed_factors(const Json& list) {
  std::vector<float> factors;
  factors.reserve(list.items().size());
  for (const Json& item : list.items())
    factors.push_back(static_cast<float>(item.number().value_or(1)));
  return factors;
}

/// Converters write SentencePiece's mark for a space in either way.
std::string with_plain_spaces(std::string_view token) {
  constexpr std::string_view mark = "\xE2\x96\x81";
  std::string text;
  while (!token.empty()) {
    const bool is_mark = token.starts_with(mark);
    text += is_mark ? ' ' : token.front();
    token.remove_prefix(is_mark ? mark.size() : 1);
  }
  return text;
}

}  // namespace

GgufKeys inherited_keys(const WeightSet& reference) {
  GgufKeys keys(*reference.shards.front().file, reference.keys);
  keys.remove_if([](std::string_view key) {
    if (!key.starts_with("general.")) return starts_with_any(key, {"quantize.", "split."});
    key.remove_prefix(key.find('.') + 1);
    return !starts_with_any(key, {"license", "sampling."}) &&
           !is_one_of(key, {"architecture", "type", "name", "alignment", "file_type",
                            "quantization_version", "size_label"});
  });
  return keys;
}

void follow_fine_tune(GgufKeys& keys, const WeightSet& reference, const SideFiles& files,
                      Findings& findings) {
  follow_templates(keys, files);
  follow_special_tokens(keys, reference, files, findings);
  follow_config(keys, reference, findings);
}

std::map<std::string, std::vector<float>> rope_factors(const WeightSet& reference,
                                                       Findings& findings) {
  std::map<std::string, std::vector<float>> all;
  if (!reference.config.model.is_object()) return all;
  const Rope rope(reference.config.model);
  for (const auto& [name, list] : {std::pair("rope_freqs.weight", ""),
                                   {"rope_factors_long.weight", "long_factor"},
                                   {"rope_factors_short.weight", "short_factor"}}) {
    const StoredTensor* tensor = reference.find(name);
    const bool is_listed = *list != '\0';
    const bool is_needed =
        is_listed ? rope.own.has(list) : is_one_of(rope.type(), {"llama3", "proportional"});
    if (!tensor && !is_needed) continue;
    // The size of a head is far below this, and a file may claim any size.
    constexpr u64 most_factors = 65'536;
    if (tensor && is_needed && tensor->dtype == DType::F32 && tensor->elements() <= most_factors) {
      std::vector<float> factors = is_listed ? listed_factors(rope[list])
                                   : rope.type() == "llama3"
                                       ? llama3_factors(rope, tensor->elements())
                                       : proportional_factors(rope, tensor->elements());
      if (factors.size() == tensor->elements()) all[name] = std::move(factors);
    }
    if (all.contains(name)) continue;
    findings.add(Code::like_mismatch, {reference.config.path},
                 "its rope is of the type {}, {} {}; give --like a GGUF with the same kind of rope",
                 quote(rope.type().empty() ? "default" : rope.type()),
                 tensor ? "which does not fit the GGUF's" : "for which the GGUF lacks",
                 quote(name));
  }
  return all;
}

void check_same_vocabulary(const WeightSet& reference, const SideFiles& files, u64 rows,
                           Findings& findings) {
  const ModelKeys& keys = reference.keys;
  if (keys.token_ends.empty()) return;
  std::map<u64, std::string> different;
  const auto compare = [&](const Token& token) {
    const auto own = keys.token(token.id);
    // Gemma 3's converter cuts this token off, since llama.cpp puts the image itself in its place.
    const bool fits =
        own ? *own == token.text || with_plain_spaces(*own) == with_plain_spaces(token.text)
            : token.id >= rows || token.text == "<image_soft_token>";
    // An added token overrides the vocabulary's.
    different.erase(token.id);
    if (!fits) different.emplace(token.id, token.text);
  };
  for_each_token(files, compare);
  if (!files.has("tokenizer.json")) {
    for (const AddedToken& token : added_tokens(files)) compare({token.id, token.text});
  }
  if (different.empty()) return;
  const auto& [id, text] = *different.begin();
  findings.add(
      Code::like_mismatch, {reference.shards.front().file->path()},
      "the output would get this tokenizer, but the source's differs in {}: its token {} is {}, "
      "not {}; make a reference with the new vocabulary by llama.cpp's converter",
      count_of(different.size(), "token"), id, quote(text),
      keys.token(id) ? quote(*keys.token(id)) : "absent");
}

}  // namespace unquant::gguf
