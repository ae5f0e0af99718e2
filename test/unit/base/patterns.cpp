// The index may offer patterns that do not match, but it must never hide one that does.
#include "base/patterns.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <random>

#include "support/catch.h"

namespace unquant::test {
namespace {

using Syntax = PatternIndex::Syntax;

std::string made_of(std::mt19937& random, const std::vector<std::string_view>& pieces) {
  std::string text;
  for (u64 i = random() % 6 + 1; i > 0; --i) text += pieces[random() % pieces.size()];
  return text;
}

TEST_CASE("every pattern that matches a name is among its candidates") {
  const std::vector<std::string_view> pieces{
      "a",   "b",    "ab",    "1",     ".",      "\\.",   "*",     "+",    "?",
      "|",   "(",    ")",     "(a|b)", "(?:b1)", "(?i)A", "(?!a)", "[ab]", "[^]a]",
      "{0}", "{,2}", "{1,2}", "\\d",   "\\b",    "^",     "$",     ".*"};
  std::mt19937 random(1);
  u64 matches = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const std::string text = made_of(random, pieces);
    const Syntax syntax = trial % 3 == 0 ? Syntax::glob : Syntax::regex;
    const PatternIndex::Pattern pattern{text, syntax};
    const PatternIndex index({&pattern, 1});
    const Regex regex(text);
    for (int i = 0; i < 20; ++i) {
      const std::string name = made_of(random, {"a", "b", "1", "."});
      if (syntax == Syntax::glob ? fnmatch(text.c_str(), name.c_str(), 0) != 0
                                 : regex.matches_start(name) != true)
        continue;
      ++matches;
      CAPTURE(text, name);
      REQUIRE(index.candidates(name).size() == 1);
    }
  }
  CHECK(matches > 2000);
}

TEST_CASE("a pattern for each layer leaves few candidates") {
  std::vector<std::string> texts(5000);
  std::vector<PatternIndex::Pattern> patterns;
  for (size_t i = 0; i < texts.size(); ++i) {
    texts[i] = fmt::format(
        fmt::runtime(i % 2 == 0 ? R"(.*layers\.{}\.mlp\..*_proj$)" : "*layers.{}.mlp*"), i);
    patterns.push_back({texts[i], i % 2 == 0 ? Syntax::regex : Syntax::glob});
  }
  const PatternIndex index(patterns);
  CHECK(index.candidates("model.layers.1234.mlp.up_proj") == std::vector<size_t>{1234});
  CHECK(index.candidates("model.layers.77.mlp.up_proj") == std::vector<size_t>{77});
}

TEST_CASE("a repeat with no lower bound is read as Python reads it") {
  CHECK(Regex("ab{,2}c").matches_start("abbc") == true);
  CHECK(Regex("ab{,2}c").matches_start("abbbc") == false);
}

}  // namespace
}  // namespace unquant::test
