#include "formats/config_keys.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace unquant {
namespace {

enum class KeyClass : u8 { unknown, read, table, harmless, refused };

class KeyVocabulary {
 public:
  KeyVocabulary() {
    add({"quant_method", "bits", "group_size", "format", "version", "ignore", "ignored_layers",
         "modules_to_not_convert"},
        KeyClass::read);
    add({"kv_cache_*", "provider", "transformers_version", "percentile"}, KeyClass::harmless);
    for (const Family& family : families()) {
      add(family.keys.read, KeyClass::read);
      add(family.keys.tables, KeyClass::table);
      add(family.keys.harmless, KeyClass::harmless);
      add(family.keys.refused, KeyClass::refused);
      for (const auto& [keys, choices] : family.keys.values) {
        for (const std::string_view key : keys)
          values_[key].insert(values_[key].end(), choices.begin(), choices.end());
      }
    }
  }

  KeyClass class_of(std::string_view key) const {
    if (const auto found = exact_.find(key); found != exact_.end()) return found->second;
    const auto matches = [&](std::string_view pattern) { return matches_stars(key, pattern); };
    const bool harmless = std::ranges::any_of(harmless_patterns_, matches) && !implies_layout(key);
    return harmless ? KeyClass::harmless : KeyClass::unknown;
  }

  bool accepts(std::string_view key, const Json& value) const {
    const auto found = values_.find(key);
    if (found == values_.end()) return true;
    const std::string word = value.boolean() ? value.text() : lowercase(value.string());
    return std::ranges::any_of(found->second,
                               [&](auto choice) { return matches_stars(word, choice); });
  }

 private:
  void add(const Names& keys, KeyClass kind) {
    for (const std::string_view key : keys) {
      if (contains(key, "*")) {
        harmless_patterns_.push_back(key);
      } else {
        exact_.emplace(key, kind);
      }
    }
  }

  std::unordered_map<std::string_view, KeyClass> exact_;
  Names harmless_patterns_;
  std::unordered_map<std::string_view, Names> values_;
};

class KeyReviewer {
 public:
  KeyReviewer(const Description& about, std::string_view already_said)
      : about_(about), already_said_(already_said) {}

  KeyReview run() {
    for (const auto& [json, file] : about_.documents()) {
      file_ = file;
      visit(*json, false);
    }
    return std::move(review_);
  }

 private:
  /// In a `table`, the keys are names that a user chose.
  void visit(const Json& value, bool table) {
    for (const auto& [key, member] : value.members()) {
      if (!member.is_set()) continue;
      if (table || contains(key, ".")) {
        visit(member, false);
      } else {
        visit_member(key, member);
      }
    }
    if (!value.has_nested_objects()) return;
    for (const Json& item : value.items()) visit(item, false);
  }

  void visit_member(const std::string& key, const Json& value) {
    static const KeyVocabulary known;
    const KeyClass kind = known.class_of(key);
    // `lm_head` is a flag to one producer, and a module with its own settings to another.
    if (kind == KeyClass::harmless && !is_module(key)) return;
    if (kind == KeyClass::refused || !known.accepts(key, value)) {
      if (contains(already_said_, key) && contains(already_said_, lowercase(value.string())))
        return;
      report(review_.refused, Code::unsupported,
             fmt::format("{} is {}, which is not supported, so the weights cannot be decoded", key,
                         value.text()));
    } else if (kind != KeyClass::unknown || is_module(key)) {
      visit(value, kind == KeyClass::table);
    } else if (implies_layout(key)) {
      report(review_.refused, Code::unsupported,
             fmt::format("the unknown key {} ({}) seems to change how the weights are laid out, so "
                         "they cannot be decoded",
                         quote(key), value.text()));
    } else {
      report(review_.unknown, Code::unknown_option,
             fmt::format("the quantization key {} is unknown; if it bears on the weights, they are "
                         "decoded wrongly",
                         quote(key)),
             !implies_values(key));
    }
  }

  bool is_module(std::string_view name) {
    if (!top_modules_) {
      top_modules_.emplace();
      for (const StoredTensor* tensor : about_.weights.tensors) {
        const std::string_view module = module_of(tensor->name);
        if (module.find('.') + 1 == module.size())
          top_modules_->insert(module.substr(0, module.size() - 1));
      }
    }
    return top_modules_->contains(name);
  }

  /// Tables repeat their keys for every layer, and a quantizer's own file repeats the config.
  void report(std::vector<Finding>& list, Code code, std::string message, bool mild = false) {
    if (list.size() < most_faults_in_a_file && said_.insert(message).second)
      list.push_back(mild_if(mild, {code, {file_}, std::move(message)}));
  }

  const Description& about_;
  std::string_view already_said_;
  std::string file_;
  std::optional<std::unordered_set<std::string_view>> top_modules_;
  std::set<std::string> said_;
  KeyReview review_;
};

}  // namespace

KeyReview review_keys(const Description& about, std::string_view already_said) {
  return KeyReviewer(about, already_said).run();
}

bool implies_values(std::string_view key) {
  const std::string name = lowercase(key);
  return contains_any(name, {"scale", "zero", "axis", "rot", "order", "format", "invers", "offset",
                             "adapter"}) &&
         !contains_any(name, {"activation", "input", "kv"});
}

bool implies_layout(std::string_view key) {
  std::string name = lowercase(key);
  for (const std::string_view innocent : {"transformer", "percentile", "quantile", "package"}) {
    for (size_t at = name.find(innocent); at != std::string::npos; at = name.find(innocent, at))
      name.replace(at, innocent.size(), innocent.size(), ' ');
  }
  return contains_any(name, {"rotation", "hadamard", "swizzle", "transform", "permut", "interleav",
                             "nibble", "pack", "layout", "tile", "semantic"});
}

}  // namespace unquant
