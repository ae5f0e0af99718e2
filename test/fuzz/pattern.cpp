// The index of patterns never hides one that matches.
#include <string>

#include "base/patterns.h"
#include "require.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace unquant;
  const std::string_view input(data, size);
  const size_t end = input.find('\n');
  if (end == std::string_view::npos || size > 200) return 0;
  const PatternIndex::Pattern pattern{input.substr(0, end), PatternIndex::Syntax::regex};
  const std::string_view name = input.substr(end + 1);
  const bool offered = !PatternIndex({&pattern, 1}).candidates(name).empty();
  require(offered || Regex(pattern.text).matches_start(name) != true, "a match is a candidate");
  return 0;
}
