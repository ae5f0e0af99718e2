// The numbered lists in a model's names, its layers and its experts, gathered in one pass.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "architecture/names.h"

namespace unquant {

/// An outline holds views of the names that it is given, so those must outlive it.
class Outline {
 public:
  /// The part of a name after a layer's or an expert's number. If that part holds an expert's
  /// number, it is kept as the texts before and after the number.
  struct Member {
    std::string_view start;
    std::string_view after_expert;
    size_t rank;

    std::string text() const;
  };

  /// For each number, its members, as sorted places in `members`.
  using List = std::map<u64, std::vector<u32>>;

  std::vector<Member> members;
  std::map<std::string_view, List> stacks;   ///< Layers, by the text before their numbers.
  std::map<std::string_view, List> experts;  ///< Experts, by the text before their numbers.

  void add(std::string_view name, size_t rank) { enter(name, rank); }

  /// Leaves tensors like this one out of every layer and expert.
  void excuse(std::string_view name);

  /// Call it after the last `add`.
  void finish();

 private:
  using Key = std::pair<std::string_view, std::string_view>;
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()(key.second.empty() ? key.first : key.second) +
             key.first.size();
    }
  };

  /// Caches the last lookup, since neighbouring names nearly always belong to the same entry.
  struct LastEntry {
    std::string_view list;
    List* entries = nullptr;
    u64 number = 0;
    std::vector<u32>* members = nullptr;

    std::vector<u32>& in(std::map<std::string_view, List>& lists, const NumberedName& name);
  };

  /// Adds the name, and returns its place if it has a number.
  std::optional<u32> enter(std::string_view name, size_t rank);
  u32 place_of(const Member& member);

  std::unordered_map<Key, u32, KeyHash> places_;
  std::set<u32> excused_;
  LastEntry last_layer_;
  LastEntry last_expert_;
};

/// The first few numbers below `count` that `list` lacks, as names under `prefix`.
std::string absent_entries(std::string_view prefix, const Outline::List& list, u64 count);

}  // namespace unquant
