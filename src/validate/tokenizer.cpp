#include "validate/tokenizer.h"

#include <algorithm>

namespace unquant {
namespace {

bool is_vocabulary_file(const Path& file) {
  const std::string name = file.filename().string();
  if (file.has_parent_path() && file.parent_path() != "tokenizer") return false;
  return is_one_of(name, {"tokenizer.json", "tekken.json"}) || name.starts_with("vocab") ||
         contains(name, ".model") || ends_with_any(name, {".spm", ".tiktoken"});
}

/// These work on bytes or characters, or bring their own code.
bool needs_no_vocabulary(const Json& settings) {
  const std::string_view type = settings["tokenizer_class"].string();
  return settings["auto_map"].is_set() ||
         std::ranges::any_of(Words{"ByT5", "Canine", "Perceiver", "Dia"},
                             [&](auto start) { return type.starts_with(start); });
}

/// Whether the tokenizer itself puts this token into inputs.
bool is_inserted(std::string_view token, const Json& settings) {
  return std::ranges::any_of(Words{"pad_token", "bos_token", "eos_token"}, [&](auto key) {
    return settings[key]["content"].otherwise(settings[key]).string() == token;
  });
}

std::vector<std::string> tokens_past(u64 rows, const Json& tokenizer, const Json& settings) {
  // Ordinary text never gives a special token, and published models list some that they lack.
  std::unordered_set<std::string_view> exempt;
  std::vector<std::string> tokens;
  const auto check = [&](std::string_view token, std::optional<double> id) {
    if (id >= static_cast<double>(rows) && exempt.insert(token).second)
      tokens.push_back(quote(token));
  };
  for (const Json& added : tokenizer["added_tokens"].items()) {
    const std::string_view token = added["content"].string();
    if (added["special"].is_set() && !is_inserted(token, settings)) exempt.insert(token);
    check(token, added["id"].number());
  }
  const Json& vocabulary = tokenizer["model"]["vocab"];
  for (const auto& [token, id] : vocabulary.members()) check(token, id.number());
  // A Unigram model lists [token, score] in the order of the ids.
  const auto listed = vocabulary.items();
  for (size_t id = rows; id < listed.size(); ++id) {
    if (!listed[id].items().empty())
      check(listed[id].items().front().string(), static_cast<double>(id));
  }
  return tokens;
}

}  // namespace

void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, const Json& tokenizer,
                     const Json& settings, Findings& findings) {
  if (set.embeddings.inputs.empty()) return;
  const Dimensions dimensions(set.weights->config.model);
  if (dimensions.text["vocab_size"].otherwise(dimensions.top["vocab_size"]).count() &&
      !needs_no_vocabulary(settings) &&
      std::ranges::none_of(checkpoint.side_files.all(),
                           [](const auto& file) { return is_vocabulary_file(file.first); })) {
    findings.add(Code::missing_tokenizer, {checkpoint.root.string()},
                 "the model has a vocabulary, but there is no tokenizer.json or other tokenizer "
                 "file; save the tokenizer into this folder");
  }

  u64 rows = 0;
  for (const OutputTensor& embedding : set.embeddings.inputs)
    rows = std::max(rows, embedding.shape.empty() ? 0 : embedding.shape.front());
  for (const auto& count :
       dimensions.counts_anywhere([](auto key) { return contains(key, "vocab_size"); }))
    rows = std::max(rows, count.value);
  const std::vector<std::string> tokens = tokens_past(rows, tokenizer, settings);
  if (tokens.empty()) return;
  findings.add(Code::token_range, {(checkpoint.root / "tokenizer.json").string()},
               "the embedding has {}, and the ids of {} lie past them, so such input crashes the "
               "model; resize the embedding, or use the model's own tokenizer",
               count_of(rows, "row"), first_few(tokens));
}

}  // namespace unquant
