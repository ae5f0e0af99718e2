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

struct MergeFault {
  Path file;
  std::string cause;
  std::string_view remedy;
};

/// The first way in which the merges of tokenizer.json, or else of merges.txt, miss the vocabulary.
std::optional<MergeFault> find_merge_fault(const SideFiles& files);

/// One more than the highest id, if one of those files tells.
std::optional<u64> token_count(const SideFiles& files);

/// The text of one of the tokenizer's special tokens, such as `eos_token`; empty if it states none.
std::string special_token(const SideFiles& files, std::string_view key);

std::optional<u64> token_id(const SideFiles& files, std::string_view text);

/// Whether the tokenizer puts its "bos" token before each text, or its "eos" token after it.
/// Nothing if its files do not say.
std::optional<bool> adds_special_token(const SideFiles& files, std::string_view kind);

/// The items of a setting that holds one value or a list of them.
std::span<const Json> one_or_many(const Json& setting);

/// Those of them that are ids.
std::vector<u64> token_ids_in(const Json& setting);

/// Makes generation stop at this token too. A model that was trained to end with it, and does not
/// stop there, runs on until its limit.
void add_end_token(SideFiles& files, u64 id);

}  // namespace unquant
