#pragma once

#include <bitset>
#include <optional>
#include <string_view>
#include <vector>

#include "base/integers.h"

namespace unquant {

/// Numbers names in the order that they come. It does not own them.
///
/// Recognition asks for a dozen absent siblings of every tensor, so a miss must be cheap: most are
/// settled by the name's ending alone, and the rest touch one cache line.
class NameTable {
 public:
  void reserve(size_t count);

  /// The name's number, and whether it is new.
  std::pair<size_t, bool> insert(std::string_view name);
  std::optional<size_t> find(std::string_view name) const;

  /// The number of the name `stem` + `ending`.
  std::optional<size_t> find(std::string_view stem, std::string_view ending) const;

  size_t size() const { return names_.size(); }

 private:
  struct Slot {
    u32 hash = 0;
    u32 entry = 0;  ///< The number plus one; 0 if the slot is free.
  };

  /// The slot that has the name, or else the free one where it belongs.
  size_t probe(std::string_view name, u32 hash) const;

  std::vector<Slot> slots_;
  std::vector<std::string_view> names_;
  std::bitset<4096> endings_;  // Hashes of each name's last four and last eight bytes.
};

}  // namespace unquant
