#include "base/json.h"

#include <limits>

#include "base/finding.h"
#include "base/json_writer.h"
#include "support/catch.h"

namespace unquant {

TEST_CASE("a lookup may miss at any level") {
  const Json json = Json::parse(R"({"a": {"b": [1, "two", true]}, "null": null})", "test");
  CHECK(json["a"]["b"].items().size() == 3);
  CHECK(json["a"]["b"].items()[1].string() == "two");
  CHECK(json["a"]["b"]["c"]["d"].is_null());
  CHECK(json["a"].string().empty());
  CHECK(json.has("null"));
  CHECK(json["null"].otherwise(json["a"]).is_object());
}

TEST_CASE("a count is a positive whole number") {
  CHECK(Json::parse("128", "test").count() == 128U);
  CHECK(Json::parse("\"128\"", "test").count() == 128U);
  for (const char* text : {"0", "-1", "1.5", "1e300", "\"8 \"", "true", "Infinity", "NaN"}) {
    CAPTURE(text);
    CHECK_FALSE(Json::parse(text, "test").count());
  }
}

TEST_CASE("configs are read as Python reads them") {
  CHECK(Json::parse(R"({"a": 1, "a": 2})", "test")["a"].count() == 2U);
  CHECK(Json::parse(R"({"a": "NaN \" Infinity"})", "test")["a"].string() == "NaN \" Infinity");
  CHECK(Json::parse("[1000000000000000019884624838656, 1]", "test").items().size() == 2);
  for (const char* text : {"", "{", "[1,]", "{'a': 1}", "[nan]", "[Infinityy]", "{} {}"}) {
    CAPTURE(text);
    CHECK_THROWS_AS(Json::parse(text, "test"), Error);
  }
}

TEST_CASE("an edit changes no other byte") {
  const Json json = Json::parse("\n{\n\t\"a\" : 1.50 ,\"b\":[ 1e3, {} ], \"a\": NaN\n}\n", "test");
  CHECK(json.with("a", "2") == "\n{\n\t\"a\" : 1.50 ,\"b\":[ 1e3, {} ], \"a\": 2\n}\n");
  CHECK(json["b"].items()[1].with("c", "null") == R"({"c": null})");
  const auto without_a = [](std::string_view key, const Json& value) {
    return key == "a" ? std::nullopt : std::optional(std::string(value.source()));
  };
  CHECK(json.edited(without_a, R"( "c":0)") == "\n{\"b\":[ 1e3, {} ], \"c\":0\n}\n");
  CHECK(json["b"].on_one_line() == "[1e3, {}]");
}

TEST_CASE("values are equal however they are spelled") {
  const auto parse = [](const char* text) { return Json::parse(text, "test"); };
  CHECK(parse(R"({"a": [1.0, "\u0062"], "c": -1})") == parse(R"({"c":-1.0,"a":[1,"b"]})"));
  CHECK_FALSE(parse("[NaN]") == parse("[Infinity]"));
  CHECK_FALSE(parse("[9007199254740992]") == parse("[9007199254740993]"));
  CHECK_FALSE(parse("[-10000000000000000000000]") == parse("[-1]"));
  CHECK_FALSE(parse("[1]") == parse("[true]"));
}

TEST_CASE("whatever is written is JSON") {
  const std::string awkward("\"\\\n\0\x1F", 5);
  JsonWriter writer(GENERATE(JsonWriter::Style::compact, JsonWriter::Style::indented));
  writer.object([&] {
    writer.field(awkward, awkward);
    writer.field("malformed", std::string_view("\xFF"));
    writer.field("infinite", std::numeric_limits<double>::infinity());
    writer.field("tenth", 0.1);
    writer.key("empty").array([] {});
  });
  const Json json = Json::parse(writer.take(), "test");
  CHECK(json.members().size() == 5);
  CHECK(json[awkward].string() == awkward);
  CHECK(json["malformed"].string() == "\xEF\xBF\xBD");
  CHECK(json["infinite"].is_null());
  CHECK(json["tenth"].number() == 0.1);
}

TEST_CASE("a config that does not parse is told where, or what it really is") {
  const auto says = [](const std::string& text, const std::string& words) {
    CHECK_THROWS_WITH(Json::parse(text, "config.json"), has_substring(words));
  };
  says("{\r\n  \"a\": NaN,\r\n  \"\xC3\xA9\": 1,}", "line 3, column 10");
  says("{\"a\": 1\n \"b\": 2}", "line 2, column 2");
  says("{\"a\": True}", "line 1, column 7");
  says("{\"a\": \"b,\n\"c\": 1}", "line 1, column 7");
  says("{\"a\": [1}", "line 1, column 9");
  says("{}\n{}", "line 2, column 1");
  says("{\"a\":\n", "line 2, column 1");
  says({"\xFF\xFE{\0}\0", 6}, "UTF-16");
  says({"{\0}\0", 4}, "UTF-16");
  says("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  says("\n<!doctype html>", "HTML");
}

}  // namespace unquant
