// What a model's side files say of its tokens, and of those that end a generation.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/side_files.h"

namespace unquant {

struct AddedToken {
  u64 id;
  std::string text;
  bool special;
};

std::vector<AddedToken> added_tokens(const SideFiles& files);

struct Token {
  u64 id;
  std::string_view text;
  bool special = false;
};

using TokenVisitor = std::function<void(const Token&)>;

/// Visits every token of tokenizer.json, or else of vocab.json or tokenizer.model: those of the
/// vocabulary, and then the added ones.
void for_each_token(const SideFiles& files, const TokenVisitor& visit);

/// A token that a merge of tokenizer.json takes or makes, but which its vocabulary lacks.
std::optional<std::string> find_unknown_merged_token(const SideFiles& files);

/// One more than the highest id, if one of those files tells.
std::optional<u64> token_count(const SideFiles& files);

/// The text of one of the tokenizer's special tokens, such as `eos_token`; empty if it states none.
std::string special_token(const SideFiles& files, std::string_view key);

std::optional<u64> token_id(const SideFiles& files, std::string_view text);

/// Whether the tokenizer puts its "bos" token before each text, or its "eos" token after it.
/// Nothing if its files do not say.
std::optional<bool> adds_special_token(const SideFiles& files, std::string_view kind);

/// The ids in a setting that holds one id or a list of them.
std::vector<u64> token_ids_in(const Json& setting);

/// Makes generation stop at this token too. A model that was trained to end with it, and does not
/// stop there, runs on until its limit.
void add_end_token(SideFiles& files, u64 id);

}  // namespace unquant
