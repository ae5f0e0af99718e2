// A hash for telling versions of things apart. It is the same on every machine.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/integers.h"

struct XXH3_state_s;

namespace unquant {

/// xxHash's XXH3. Nobody gains from a collision, and 64 bits rule out a chance one.
class Hash {
 public:
  Hash();

  void add(u64 number) {
    if (waiting_ == numbers_.size()) add_bytes({});
    numbers_[waiting_++] = number;
  }
  void add(std::string_view text) {
    add(text.size());
    add_bytes({reinterpret_cast<const u8*>(text.data()), text.size()});
  }
  /// The result does not depend on how the bytes are divided among calls.
  void add_bytes(std::span<const u8> bytes);

  u64 value();

 private:
  struct Free {
    void operator()(XXH3_state_s* state) const;
  };

  std::unique_ptr<XXH3_state_s, Free> state_;
  // A plan has millions of numbers, and a call into the library for each would show in its time.
  std::array<u64, 64> numbers_{};
  size_t waiting_ = 0;
};

u64 hash_of_text(std::string_view text);

/// `count` positions below `size`, one from each stretch of it. They are the same on every run, but
/// follow no period, so they do not all fall on one kind of layer.
std::vector<size_t> spread_sample(size_t size, size_t count);

}  // namespace unquant
