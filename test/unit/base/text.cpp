#include "base/text.h"

#include <vector>

#include "support/catch.h"

namespace unquant {

TEST_CASE("sizes are decimal unless they say otherwise") {
  CHECK(parse_size("123") == 123U);
  CHECK(parse_size("5GB") == 5'000'000'000U);
  CHECK(parse_size("5gib") == u64{5} << 30);
  CHECK(parse_size("500M") == 500'000'000U);
  CHECK(parse_size("1.5 gb") == 1'500'000'000U);
  for (const char* text : {"", "GB", "-1", "1..5G", "5 parsecs", "nan", "inf", "99999999999TB"}) {
    CAPTURE(text);
    CHECK_FALSE(parse_size(text));
  }
}

TEST_CASE("a count is digits that fit 64 bits") {
  CHECK(parse_count("007") == 7U);
  CHECK(parse_count("18446744073709551615") == ~u64{0});
  for (const char* text : {"", "+1", "-1", " 1", "1 ", "1.0", "18446744073709551616"}) {
    CAPTURE(text);
    CHECK_FALSE(parse_count(text));
  }
}

TEST_CASE("UTF-8 is judged strictly") {
  CHECK(utf8_length("ab") == 1);
  CHECK(utf8_length("\xC3\xA9") == 2);
  CHECK(utf8_length("\xE2\x82\xAC") == 3);
  CHECK(utf8_length("\xF4\x8F\xBF\xBF") == 4);
  // A stray tail, a cut-off character, two overlong forms, a surrogate, and U+110000.
  for (const char* text :
       {"\x80", "\xE2\x82", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    CHECK(utf8_length(text) == 0);
  }
}

TEST_CASE("only harmless characters reach a terminal") {
  CHECK(printable("caf\xC3\xA9.weight") == "caf\xC3\xA9.weight");
  for (const char* text : {"\x1B", "\r", "\n", "\x7F", "\xC2\x9B", "\xFF"}) {
    CHECK(printable(text).starts_with('\\'));
    CHECK_FALSE(contains(printable(text), text));
  }
  CHECK(quote(std::string(1'000'000, 'x')).size() < 1000);
}

TEST_CASE("numbers and lists read well") {
  CHECK(with_commas(999) == "999");
  CHECK(with_commas(1'000'000) == "1,000,000");
  CHECK(count_of(1, "shard") == "1 shard");
  CHECK(count_of(0, "shard") == "0 shards");
  CHECK(human_bytes(1'500'000'000) == "1.50 GB");
  const std::vector<std::string> names{"a", "b", "c", "d", "e"};
  CHECK(first_few(names) == "a, b, c and 2 more");
  CHECK(first_few(names, 5) == "a, b, c, d, e");
}

TEST_CASE("direction controls are escaped, and the scripts that need none stay") {
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  CHECK(printable("a\xE2\x80\xAEz\xE2\x81\xA6") == R"(a\xe2\x80\xaez\xe2\x81\xa6)");
  CHECK(printable("\xD7\x90\xE2\x80\x93") == "\xD7\x90\xE2\x80\x93");
}

TEST_CASE("a word for a shell is quoted unless it is plain") {
  CHECK(shell_word("models/a-1.5_b") == "models/a-1.5_b");
  CHECK(shell_word("") == "''");
  CHECK(shell_word("a b$(c)*") == "'a b$(c)*'");
  CHECK(shell_word("it's") == R"('it'\''s')");
  CHECK(shell_word("a\n'\\") == R"($'a\x0a\x27\x5c')");
  CHECK(shell_path("-rf") == "./-rf");
}

TEST_CASE("each star takes as little as it can, from the left") {
  CHECK(replace_stars("a.b.c.d", "*.*", "*|*") == "a|b.c.d");
  CHECK(replace_stars("model.0.w", "model.*.w", "*.scale") == "0.scale");
  CHECK(replace_stars("x.w", "*.w", "scale") == "scale");
  CHECK(replace_stars("a", "a", "b") == "b");
  CHECK(matches_stars("a?[b]", "a?*]"));
  for (const char* pattern : {"ab*ba", "ab", "*b", "b*", "*c*"})
    CHECK_FALSE(matches_stars("aba", pattern));
}

}  // namespace unquant
