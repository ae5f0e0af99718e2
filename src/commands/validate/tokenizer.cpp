#include "commands/validate/validate.h"

#include <algorithm>

#include "checkpoint/side_faults.h"
#include "checkpoint/tokens.h"

namespace unquant {
namespace {

bool is_vocabulary_file(const Path& file) {
  const std::string name = file.filename().string();
  if (file.has_parent_path() && file.parent_path() != "tokenizer") return false;
  return is_one_of(name, {"tokenizer.json", "tekken.json"}) || name.starts_with("vocab") ||
         contains(name, ".model") || ends_with_any(name, {".spm", ".tiktoken"});
}

class TokenizerChecker {
 public:
  TokenizerChecker(const ModelSet& set, const Checkpoint& checkpoint, Findings& findings)
      : set_(set),
        root_(checkpoint.root),
        files_(checkpoint.side_files),
        findings_(findings),
        dimensions_(set.weights->config.model),
        settings_(files_.json("tokenizer_config.json")),
        generation_(files_.json("generation_config.json")) {
    for (const OutputTensor& embedding : set.embeddings.inputs)
      rows_ = std::max(rows_, embedding.shape.empty() ? 0 : embedding.shape.front());
    for (const auto& count :
         dimensions_.counts_anywhere([](auto key) { return contains(key, "vocab_size"); }))
      rows_ = std::max(rows_, count.value);
  }

  void run() {
    check_templates();
    check_merges();
    check_settings();
    check_generation_numbers();
    if (set_.embeddings.inputs.empty()) return;
    check_presence();
    check_vocabulary();
    check_stated_ids(dimensions_.top, "config.json");
    if (&dimensions_.text != &dimensions_.top) check_stated_ids(dimensions_.text, "config.json");
    check_stated_ids(generation_, "generation_config.json");
  }

 private:
  Location location(const Path& name) const { return {(root_ / name).string()}; }

  void check_presence() {
    // Some tokenizers work on bytes or characters, and some bring their own code.
    const bool needs_no_file =
        settings_["auto_map"].is_set() || starts_with_any(settings_["tokenizer_class"].string(),
                                                          {"ByT5", "Canine", "Perceiver", "Dia"});
    if (!dimensions_.text["vocab_size"].otherwise(dimensions_.top["vocab_size"]).count() ||
        needs_no_file || std::ranges::any_of(files_.all(), [](const auto& file) {
          return is_vocabulary_file(file.first);
        }))
      return;
    findings_.add(Code::missing_tokenizer, {root_.string()},
                  "the model has a vocabulary, but there is no tokenizer.json or other tokenizer "
                  "file; save the tokenizer into this folder");
  }

  void check_merges() {
    if (const auto fault = find_merge_fault(files_)) {
      findings_.add(Code::bad_side_file, location(fault->file),
                    "{}, so the tokenizer does not work; {}", fault->cause, fault->remedy);
    }
  }

  void check_settings() {
    const auto report = [&](std::string_view key, std::string_view kind) {
      findings_.add(Code::bad_setting, location("tokenizer_config.json"),
                    "{} is {}, so the tokenizer fails; it must be {}", key, settings_[key].text(),
                    kind);
    };
    for (const char* key : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
      if (settings_[key].is_array() || settings_[key].number())
        report(key, "the text of one token");
    }
    if (!settings_["model_max_length"].string().empty())
      report("model_max_length", "a number, without quotes");
  }

  /// transformers loads any value, and fails on a wrong one only when it generates.
  void check_generation_numbers() {
    const bool samples = generation_["do_sample"].is_set();
    for (const auto& [key, value] : generation_.members()) {
      const bool is_factor = key == "repetition_penalty" || (samples && key == "temperature");
      const bool is_number =
          is_factor || ends_with_any(key, {"_token_id", "_length", "_new_tokens"}) ||
          key == "num_beams" || (samples && is_one_of(key, {"top_k", "top_p", "min_p"}));
      const auto is_wrong = [&](const Json& item) {
        if (key == "top_k") return !is_digits(item.source());
        if (!is_factor || item.number() == 1) return !item.string().empty() || item.is_null();
        // Python reads 2 as an int, and these must be floats.
        return !(item.number() > 0) || is_digits(item.source());
      };
      if (!is_number || std::ranges::none_of(one_or_many(value), is_wrong)) continue;
      findings_.add(Code::bad_setting, location("generation_config.json"),
                    "{} is {}, so generation fails; it must be {}", printable(key), value.text(),
                    is_factor        ? "a number above 0, with a decimal point"
                    : key == "top_k" ? "a whole number, 0 or more"
                                     : "a number, without quotes");
    }
  }

  /// Whether the tokenizer itself puts this token into inputs.
  bool is_inserted(std::string_view token) const {
    return std::ranges::any_of(Words{"pad_token", "bos_token", "eos_token"}, [&](auto key) {
      return settings_[key]["content"].otherwise(settings_[key]).string() == token;
    });
  }

  void check_vocabulary() {
    const std::string end = special_token(files_, "eos_token");
    std::optional<u64> end_id;
    u64 count = 0;
    std::map<std::string, u64> past;
    std::set<std::string, std::less<>> absent{special_token(files_, "bos_token"),
                                              special_token(files_, "pad_token")};
    for_each_token(files_, [&](const Token& token) {
      count = std::max(count, token.id + 1);
      if (const auto named = absent.find(token.text); named != absent.end()) absent.erase(named);
      if (token.text == end) end_id = token.id;
      if (token.id < rows_) return;
      past[std::string(token.text)] = token.id;
      // Ordinary text never gives a special token, and published models list some that they lack.
      if (token.special && !is_inserted(token.text)) past.erase(std::string(token.text));
    });
    const bool has_tokens = count > 0;
    // Loaders append a special token that the vocabulary lacks.
    for (const std::string& text : absent) {
      if (has_tokens && !text.empty() && text != end && count++ >= rows_) past[text] = count - 1;
    }
    report_tokens_past(past);
    // A file that does not parse has been reported already.
    if (const Json empty = has_tokens ? Json() : files_.json("tokenizer.json");
        empty.is_object() && !empty.has("model")) {
      findings_.add(Code::bad_side_file, location("tokenizer.json"),
                    "it has no model, so it is no tokenizer; save the tokenizer again");
    }
    for (const AddedToken& token : added_tokens(files_)) {
      if (token.text == end && !end_id) end_id = token.id;
    }
    if (end.empty() || !generates()) return;
    if (end_id) return check_stop(end, *end_id);
    if (!has_tokens) return;
    findings_.add(Code::end_token, location("tokenizer_config.json"),
                  "eos_token is {}, which the vocabulary lacks, so loaders give it an id that the "
                  "model never learned; name a token of the vocabulary",
                  quote(end));
  }

  void report_tokens_past(const std::map<std::string, u64>& past) {
    if (past.empty()) return;
    std::multimap<u64, std::string_view> by_id;
    for (const auto& [text, id] : past) by_id.emplace(id, text);
    std::vector<std::string> tokens;
    tokens.reserve(by_id.size());
    for (const auto& [id, text] : by_id) tokens.push_back(quote(text));
    findings_.add(
        Code::token_range,
        location(files_.has("tokenizer.json") ? "tokenizer.json" : "tokenizer_config.json"),
        "the embedding has {}, and the ids of {} lie past them, so such input crashes the "
        "model; resize the embedding, or use the model's own tokenizer",
        count_of(rows_, "row"), first_few(tokens));
  }

  /// Embedding models keep the class of the language model that they came from.
  bool generates() const {
    const auto classes = dimensions_.top["architectures"].items();
    return !classes.empty() && !files_.has("modules.json") &&
           generates_text(classes.front().string());
  }

  void check_stop(std::string_view end, u64 id) {
    // Once there are generation settings, loaders no longer take the ids from the model's config.
    const bool has_own = generation_.is_object();
    const Json& in_config =
        dimensions_.top["eos_token_id"].otherwise(dimensions_.text["eos_token_id"]);
    const Json& stops = has_own ? generation_["eos_token_id"] : in_config;
    const bool takes_default =
        !has_own && !dimensions_.top.has("eos_token_id") && !dimensions_.text.has("eos_token_id");
    if (takes_default || id >= rows_ ||
        std::ranges::count(one_or_many(stops), static_cast<double>(id), &Json::number) > 0)
      return;
    findings_.add(Code::end_token, location(has_own ? "generation_config.json" : "config.json"),
                  "the tokenizer ends a text with {}, whose id is {}, but eos_token_id is {}, so "
                  "generation does not stop there; add {} to it",
                  quote(end), id, stops.is_null() ? "missing" : stops.text(), id);
  }

  void check_stated_ids(const Json& settings, const Path& file) {
    for (const char* key :
         {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}) {
      const auto ids = one_or_many(settings[key]);
      const auto past = std::ranges::find_if(
          ids, [&](const Json& id) { return id.number() >= static_cast<double>(rows_); });
      if (past == ids.end()) continue;
      findings_.add(
          Code::token_range, location(file),
          "{} names the token {}, but the embedding has {}, so the model can neither read "
          "nor write it; set it to the id that the tokenizer has",
          key, past->text(), count_of(rows_, "row"));
    }
  }

  void check_templates() {
    for (const auto& [name, file] : files_.all()) {
      if (side_group_of(name) != SideGroup::chat_template) continue;
      if (name.extension() == ".jinja") check_template(files_.text(name), name);
      if (name.extension() == ".json") check_templates(files_.json(name)["chat_template"], name);
    }
    // Loaders prefer the template's own file.
    if (!files_.has("chat_template.jinja"))
      check_templates(settings_["chat_template"], "tokenizer_config.json");
  }

  /// The setting is one template, or a list of named ones.
  void check_templates(const Json& setting, const Path& file) {
    check_template(setting.string(), file);
    for (const Json& named : setting.items()) check_template(named["template"].string(), file);
  }

  void check_template(std::string_view text, const Path& file) {
    if (const auto fault = find_template_fault(text)) {
      findings_.add(Code::bad_side_file, location(file),
                    "in the chat template, {}, so no chat can be formatted; repair it, or restore "
                    "the model's own",
                    *fault);
    }
  }

  const ModelSet& set_;
  const Path& root_;
  const SideFiles& files_;
  Findings& findings_;
  const Dimensions dimensions_;
  const Json settings_;
  const Json generation_;
  u64 rows_ = 0;
};

}  // namespace

void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, Findings& findings) {
  TokenizerChecker(set, checkpoint, findings).run();
}

}  // namespace unquant
