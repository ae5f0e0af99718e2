// The numbered lists in a model's names, its layers and its experts, gathered in one pass.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "architecture/names.h"

namespace unquant {

/// It does not own the names.
class Outline {
 public:
  /// What follows a layer's or an expert's number. An expert's number within it is left out, which
  /// splits it in two.
  struct Member {
    std::string_view start;
    std::string_view after_expert;
    size_t rank;

    std::string text() const;
  };

  /// For each number, its members, as sorted places in `members`.
  using List = std::map<u64, std::vector<u32>>;

  std::vector<Member> members;
  std::map<std::string_view, List> stacks;   ///< Of layers, by what precedes their numbers.
  std::map<std::string_view, List> experts;  ///< Likewise.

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

  /// Neighbouring names nearly always belong to the same entry.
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
