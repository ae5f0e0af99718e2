#pragma once

#include <cstdio>
#include <cstdlib>

namespace unquant {

/// Crashes, which is how a fuzz target tells libFuzzer to keep the input.
inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "does not hold: %s\n", property);
  std::abort();
}

}  // namespace unquant
