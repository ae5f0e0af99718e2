#include "base/name_table.h"

#include <bit>
#include <cstring>
#include <string>
#include <utility>

namespace unquant {
namespace {

u32 hash_of(std::string_view name) { return static_cast<u32>(std::hash<std::string_view>()(name)); }

/// Twelve bits for the last bytes of `name`, if it is long enough to fill a `Word`.
template <class Word>
std::optional<size_t> hash_of_ending(std::string_view name) {
  Word ending = 0;
  if (name.size() < sizeof(ending)) return std::nullopt;
  std::memcpy(&ending, &name[name.size() - sizeof(ending)], sizeof(ending));
  return u64{ending} * 0x9E37'79B9'7F4A'7C15 >> 52;
}

}  // namespace

void NameTable::reserve(size_t count) {
  if (2 * count <= slots_.size()) return;
  const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(std::bit_ceil(2 * count)));
  names_.reserve(slots_.size() / 2);
  for (const Slot& slot : old) {
    if (slot.entry != 0) slots_[probe(names_[slot.entry - 1], slot.hash)] = slot;
  }
}

std::pair<size_t, bool> NameTable::insert(std::string_view name) {
  reserve(size() + 1);
  const u32 hash = hash_of(name);
  Slot& slot = slots_[probe(name, hash)];
  if (slot.entry != 0) return {slot.entry - 1, false};
  names_.push_back(name);
  for (const auto ending : {hash_of_ending<u32>(name), hash_of_ending<u64>(name)}) {
    if (ending) endings_[*ending] = true;
  }
  slot = {hash, static_cast<u32>(size())};
  return {size() - 1, true};
}

std::optional<size_t> NameTable::find(std::string_view name) const {
  const u32 entry = slots_.empty() ? 0 : slots_[probe(name, hash_of(name))].entry;
  return entry == 0 ? std::nullopt : std::optional<size_t>(entry - 1);
}

std::optional<size_t> NameTable::find(std::string_view stem, std::string_view ending) const {
  if (ending.empty()) return find(stem);
  for (const auto hash : {hash_of_ending<u32>(ending), hash_of_ending<u64>(ending)}) {
    if (hash && !endings_[*hash]) return std::nullopt;
  }
  thread_local std::string name;
  return find(name.assign(stem).append(ending));
}

size_t NameTable::probe(std::string_view name, u32 hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t i = hash & mask;; i = (i + 1) & mask) {
    const Slot& slot = slots_[i];
    if (slot.entry == 0 || (slot.hash == hash && names_[slot.entry - 1] == name)) return i;
  }
}

}  // namespace unquant
