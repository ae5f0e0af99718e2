// A hash for telling versions of things apart.
#pragma once

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "base/integers.h"

namespace unquant {

/// A word at a time through SplitMix64's finaliser. Nobody gains from a collision, and 64 bits rule
/// out a chance one. It must be the same on every machine, which `std::hash` is not.
class Hash {
 public:
  void add(u64 number) {
    state_ = (state_ ^ number) + 0x9E37'79B9'7F4A'7C15;
    state_ = (state_ ^ state_ >> 30) * 0xBF58'476D'1CE4'E5B9;
    state_ = (state_ ^ state_ >> 27) * 0x94D0'49BB'1331'11EB;
    state_ ^= state_ >> 31;
  }
  void add(std::string_view text) {
    add(text.size());
    for (size_t done = 0; done < text.size(); done += sizeof(u64)) {
      u64 word = 0;
      std::memcpy(&word, &text[done], std::min(sizeof word, text.size() - done));
      add(word);
    }
  }
  u64 value() const { return state_; }

 private:
  u64 state_ = 0;
};

/// `count` positions below `size`, one from each stretch of it. They are the same on every run, but
/// follow no period, so they do not all fall on one kind of layer.
inline std::vector<size_t> spread_sample(size_t size, size_t count) {
  std::vector<size_t> positions;
  for (size_t i = 0; i < count; ++i) {
    Hash place;
    place.add(i);
    const size_t first = i * size / count;
    positions.push_back(first +
                        place.value() % std::max<size_t>((i + 1) * size / count - first, 1));
  }
  return positions;
}

}  // namespace unquant
