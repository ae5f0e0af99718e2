#include "base/hash.h"

#include <xxhash.h>

#include <algorithm>
#include <random>
#include <utility>

namespace unquant {

Hash::Hash() : state_(XXH3_createState()) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Hash::Free::operator()(XXH3_state_s* state) const { XXH3_freeState(state); }

void Hash::add_bytes(std::span<const u8> bytes) {
  XXH3_64bits_update(state_.get(), numbers_.data(), std::exchange(waiting_, 0) * sizeof(u64));
  if (!bytes.empty()) XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

u64 Hash::value() {
  add_bytes({});
  return XXH3_64bits_digest(state_.get());
}

u64 hash_of_text(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

std::vector<size_t> spread_sample(size_t size, size_t count) {
  std::mt19937_64 random;  // The standard fixes its sequence.
  std::vector<size_t> positions;
  for (size_t i = 0; i < count; ++i) {
    const size_t first = i * size / count;
    positions.push_back(first + random() % std::max<size_t>((i + 1) * size / count - first, 1));
  }
  return positions;
}

}  // namespace unquant
