#include "checkpoint/tokens.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "base/json.h"
#include "base/json_document.h"
#include "base/text.h"
#include "checkpoint/piece_model.h"

namespace unquant {
namespace {

using simdjson::SUCCESS;
using simdjson::dom::element;

constexpr const char* tokenizer_name = "tokenizer.json";

/// A vocabulary can have a million entries, which are too many for a `Json` tree.
void with_document(const SideFiles& files, const Path& name,
                   const std::function<void(element)>& use) {
  if (!files.has(name)) return;
  try {
    use(JsonDocument(files.text(name), JsonSyntax::python, {}, Code::bad_side_file).root());
  } catch (const Error& error) {
    rethrow_if_fatal(error);  // `SideFiles::check` reports any other.
  }
}

/// Visits the members of an object that gives each token's id.
void for_each_mapped_token(const auto& map, const TokenVisitor& visit) {
  simdjson::dom::object ids;
  if (map.get(ids) != SUCCESS) return;
  for (const auto entry : ids) {
    if (u64 id = 0; entry.value.get(id) == SUCCESS) visit({id, entry.key});
  }
}

/// Such a tokenizer may read its files in any way.
bool has_own_code(const SideFiles& files) {
  return files.json("tokenizer_config.json")["auto_map"].is_set();
}

/// Visits the tokens of the files from which a tokenizer is built that has no tokenizer.json.
void for_each_source_token(const SideFiles& files, const TokenVisitor& visit) {
  if (has_own_code(files)) return;
  bool is_known = false;
  const auto note = [&](const Token& token) {
    is_known = true;
    visit(token);
  };
  with_document(files, "vocab.json", [&](element map) { for_each_mapped_token(map, note); });
  if (!is_known && files.has("tokenizer.model")) {
    const std::string bytes = files.text("tokenizer.model");
    const PieceModel model = parse_piece_model(bytes).value_or(PieceModel());
    for (u64 id = 0; model.is_whole && id < model.pieces.size(); ++id) note({id, model.pieces[id]});
  }
  if (!is_known) return;
  const std::vector<AddedToken> added = added_tokens(files);
  for (const AddedToken& token : added) visit({token.id, token.text, token.special});
  if (!added.empty()) return;
  with_document(files, "added_tokens.json",
                [&](element map) { for_each_mapped_token(map, visit); });
}

void for_each_added_token(element tokenizer, const auto& visit) {
  simdjson::dom::array tokens;
  if (tokenizer["added_tokens"].get(tokens) != SUCCESS) return;
  for (const element token : tokens) {
    u64 id = 0;
    std::string_view text;
    bool special = false;
    if (token["id"].get(id) == SUCCESS && token["content"].get(text) == SUCCESS)
      visit(Token{id, text, token["special"].get(special) == SUCCESS && special});
  }
}

/// A merge is a pair of tokens, or in older files one string with a space between the two.
std::optional<std::pair<std::string_view, std::string_view>> tokens_of_merge(element merge) {
  std::string_view left;
  std::string_view right;
  if (merge.at(0).get(left) == SUCCESS && merge.at(1).get(right) == SUCCESS) return {{left, right}};
  if (merge.get(left) != SUCCESS || left.starts_with("#version") || !contains(left, " "))
    return std::nullopt;
  return {{left.substr(0, left.find(' ')), left.substr(left.find(' ') + 1)}};
}

/// Each merge takes two tokens of the vocabulary, and makes a third.
class MergeChecker {
 public:
  /// Some vocabularies `mark` the tokens that go on with a word. A merge drops the second's mark.
  MergeChecker(const char* file, simdjson::dom::object ids, std::string_view mark)
      : file_(file), mark_(mark), known_(ids.size()) {
    for (const auto entry : ids) known_.insert(entry.key);
  }

  std::optional<MergeFault> check(std::string_view left, std::string_view right) {
    merged_.assign(left).append(right.substr(std::min(mark_.size(), right.size())));
    for (const std::string_view token : {left, right, std::string_view(merged_)}) {
      if (known_.contains(token)) continue;
      return MergeFault{
          file_,
          fmt::format("a merge needs the token {}, which the vocabulary lacks", quote(token)),
          "if you removed tokens, remove their merges too"};
    }
    return std::nullopt;
  }

 private:
  const char* file_;
  std::string_view mark_;
  std::unordered_set<std::string_view> known_;
  std::string merged_;
};

std::optional<MergeFault> check_listed_merges(element tokenizer) {
  const auto model = tokenizer["model"];
  simdjson::dom::object ids;
  simdjson::dom::array merges;
  if (model["vocab"].get(ids) != SUCCESS || model["merges"].get(merges) != SUCCESS)
    return std::nullopt;
  std::string_view mark;
  if (model["continuing_subword_prefix"].get(mark) != SUCCESS) mark = "";
  MergeChecker checker(tokenizer_name, ids, mark);
  for (const element merge : merges) {
    const auto pair = tokens_of_merge(merge);
    if (auto fault = pair ? checker.check(pair->first, pair->second) : std::nullopt) return fault;
  }
  return std::nullopt;
}

/// Only for a byte-level BPE, as GPT-2's is. Other tokenizers have a vocab.json with no merges, or
/// with merges in a notation of their own.
std::optional<MergeFault> check_merges_file(const SideFiles& files, element vocabulary) {
  constexpr const char* name = "merges.txt";
  constexpr std::string_view restore = "restore the model's own merges.txt";
  constexpr std::string_view space = "\xC4\xA0";  // How such a vocabulary spells one.
  simdjson::dom::object ids;
  if (vocabulary.get(ids) != SUCCESS) return std::nullopt;
  u64 words = 0;
  for (const auto entry : ids) words += entry.key.starts_with(space) && entry.key != space ? 1 : 0;
  // The same character is a letter in Maltese, so a few such tokens prove nothing.
  if (5 * words <= ids.size()) return std::nullopt;

  const std::string text = files.has(name) ? files.text(name) : "";
  std::vector<std::string_view> lines = split(without_mark(text), '\n');
  if (!lines.empty() && lines.back().empty()) lines.pop_back();
  MergeChecker checker(name, ids, "");
  bool has_merges = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].starts_with("#version")) continue;
    if (lines[i].ends_with('\r')) lines[i].remove_suffix(1);
    const auto pair = split(lines[i], ' ');
    if (pair.size() != 2)
      return MergeFault{name, fmt::format("line {} is no pair of tokens", i + 1), restore};
    if (auto fault = checker.check(pair[0], pair[1])) return fault;
    has_merges = true;
  }
  if (has_merges) return std::nullopt;
  return MergeFault{name, "vocab.json has words, but there are no merges that make them", restore};
}

/// Whether a post-processor puts `token` at one end of a text. Nothing if it puts another token
/// there, or is of a kind that does not show what it adds.
std::optional<bool> processor_adds(element processor, std::string_view token, bool at_start) {
  std::string_view text;
  if (processor.is_null() || (processor["type"].get(text) == SUCCESS && text == "ByteLevel"))
    return false;
  simdjson::dom::array parts;
  if (processor["single"].get(parts) == SUCCESS && parts.size() > 0) {
    const auto outermost = parts.at(at_start ? 0 : parts.size() - 1);
    if (outermost["SpecialToken"]["id"].get(text) != SUCCESS) return false;
    return text == token ? std::optional(true) : std::nullopt;
  }
  if (processor["processors"].get(parts) != SUCCESS) return std::nullopt;
  std::optional<bool> adds = false;
  for (const element step : parts) {
    const auto own = processor_adds(step, token, at_start);
    if (own == true) return true;
    if (!own) adds.reset();
  }
  return adds;
}

std::string list_of(std::span<const u64> ids) {
  return ids.size() == 1 ? std::to_string(ids.front()) : fmt::format("[{}]", fmt::join(ids, ", "));
}

}  // namespace

void for_each_token(const SideFiles& files, const TokenVisitor& visit) {
  if (!files.has(tokenizer_name)) return for_each_source_token(files, visit);
  with_document(files, tokenizer_name, [&](element tokenizer) {
    for_each_mapped_token(tokenizer["model"]["vocab"], visit);
    u64 id = 0;
    std::string_view text;
    // A Unigram model lists [token, score] in the order of the ids.
    if (simdjson::dom::array pieces; tokenizer["model"]["vocab"].get(pieces) == SUCCESS) {
      for (const element piece : pieces)
        visit({id++, piece.at(0).get(text) == SUCCESS ? text : ""});
    }
    for_each_added_token(tokenizer, visit);
  });
}

std::vector<AddedToken> added_tokens(const SideFiles& files) {
  std::vector<AddedToken> tokens;
  const Json settings = files.json("tokenizer_config.json");
  for (const auto& [id, token] : settings["added_tokens_decoder"].members()) {
    if (const auto number = parse_count(id))
      tokens.push_back(
          {*number, std::string(token["content"].string()), token["special"].is_set()});
  }
  if (!tokens.empty()) return tokens;
  with_document(files, tokenizer_name, [&](element tokenizer) {
    for_each_added_token(tokenizer, [&](const Token& token) {
      tokens.push_back({token.id, std::string(token.text), token.special});
    });
  });
  return tokens;
}

std::optional<MergeFault> find_merge_fault(const SideFiles& files) {
  std::optional<MergeFault> fault;
  with_document(files, tokenizer_name,
                [&](element tokenizer) { fault = check_listed_merges(tokenizer); });
  if (!files.has(tokenizer_name) && !has_own_code(files)) {
    with_document(files, "vocab.json",
                  [&](element vocabulary) { fault = check_merges_file(files, vocabulary); });
  }
  return fault;
}

std::optional<u64> token_count(const SideFiles& files) {
  std::optional<u64> count;
  for_each_token(files,
                 [&](const Token& token) { count = std::max(count.value_or(0), token.id + 1); });
  return count;
}

std::string special_token(const SideFiles& files, std::string_view key) {
  // As in transformers, special_tokens_map.json counts only if the settings list no added tokens.
  const Json settings = files.json("tokenizer_config.json");
  const Json older =
      settings.has("added_tokens_decoder") ? Json() : files.json("special_tokens_map.json");
  const Json& token = older[key].otherwise(settings[key]);
  return std::string(token["content"].otherwise(token).string());
}

std::optional<u64> token_id(const SideFiles& files, std::string_view text) {
  const std::vector<AddedToken> added = added_tokens(files);
  if (const auto token = std::ranges::find(added, text, &AddedToken::text); token != added.end())
    return token->id;
  std::optional<u64> found;
  for_each_token(files, [&](const Token& token) {
    if (token.text == text) found = token.id;
  });
  return found;
}

std::optional<bool> adds_special_token(const SideFiles& files, std::string_view kind) {
  std::optional<bool> adds =
      files.json("tokenizer_config.json")[fmt::format("add_{}_token", kind)].boolean();
  const std::string token = special_token(files, fmt::format("{}_token", kind));
  if (adds || token.empty()) return adds;
  with_document(files, tokenizer_name, [&](element tokenizer) {
    if (element processor; tokenizer["post_processor"].get(processor) == SUCCESS)
      adds = processor_adds(processor, token, kind == "bos");
  });
  return adds;
}

std::span<const Json> one_or_many(const Json& setting) {
  return setting.is_array() ? setting.items() : std::span(&setting, setting.is_null() ? 0 : 1);
}

std::vector<u64> token_ids_in(const Json& setting) {
  std::vector<u64> ids;
  for (const Json& id : one_or_many(setting)) {
    if (id.number() >= 0) ids.push_back(static_cast<u64>(std::min(*id.number(), 0x1p62)));
  }
  return ids;
}

void add_end_token(SideFiles& files, u64 id) {
  const Path name = "generation_config.json";
  const Json config = files.json("config.json");
  const auto of_model = [&](std::string_view key) {
    return token_ids_in(config[key].otherwise(config["text_config"][key]));
  };
  const Json settings = files.json(name);
  if (files.has(name) && !settings.is_object()) return;

  std::vector<u64> ids = token_ids_in(settings["eos_token_id"]);
  const bool is_inherited = ids.empty();
  if (is_inherited) ids = of_model("eos_token_id");
  const bool is_known = std::ranges::count(ids, id) > 0;
  if (is_known && !(is_inherited && files.has(name))) return;
  if (!is_known) ids.push_back(id);

  if (!files.has(name)) {
    files.set_text(name, "{}\n");
    // Once this file exists, loaders no longer take these from the model's config.
    for (const char* key : {"decoder_start_token_id", "pad_token_id", "bos_token_id"}) {
      if (!of_model(key).empty()) files.set_member(name, key, list_of(of_model(key)));
    }
  }
  files.set_member(name, "eos_token_id", list_of(ids));
}

}  // namespace unquant
