#include "checkpoint/config.h"

#include <array>

#include "support/catch.h"

namespace unquant {
namespace {

std::string edit_text(const std::string& text, const ConfigEdit& edit) {
  return edit_config(Json::parse(text, "config.json"), edit);
}

}  // namespace

TEST_CASE("a quantization key leaves with one comma, wherever it stands") {
  const std::array<std::string_view, 1> extra{"expert_dtype"};
  CHECK(edit_text(R"({"quantization":{},"a":1})", {}) == R"({"a":1})");
  CHECK(edit_text(R"({"a":1, "quantization":[{}], "b":2})", {}) == R"({"a":1, "b":2})");
  CHECK(edit_text("{\n \"a\": 1,\n \"expert_dtype\": \"fp4\"\n}", {{}, false, extra}) ==
        "{\n \"a\": 1\n}");
  CHECK(edit_text(R"({"quantization":1,"compression_config":null})", {}) == "{}");
  CHECK(edit_text(R"({"a":[0,{"quantization_config":{"b":"}"}}]})", {}) == R"({"a":[0,{}]})");
  CHECK(edit_text(R"({"\u0071uantization":1})", {}) == "{}");
}

TEST_CASE("only model configs are edited") {
  const ConfigEdit edit{DType::F16};
  CHECK(edit_text(R"({"a":{"quantization":1,"dtype":"float32","model_type":"x"}})", edit) ==
        R"({"a":{"dtype":"float16","model_type":"x"}})");
  CHECK(edit_text(R"({"a_config":{"quantization":1}})", edit) == R"({"a_config":{}})");
  const std::string others =
      R"({"labels":{"quantization":0,"quantization_config":1},"input":{"dtype":"float32"}})";
  CHECK(edit_text(others, edit) == others);
}

TEST_CASE("lookalikes stay") {
  const std::string text =
      R"({"a":"quantization","b":["dtype","float32"],"quantization_bit":4,"dtype":"int64"})";
  CHECK(edit_text(text, {DType::F16}) == text);
}

TEST_CASE("types are set where the config has them") {
  const std::string text = R"({"dtype":"fp8","a_config":{"torch_dtype" : "float16"},"b":{}})";
  CHECK(edit_text(text, {}) == text);
  CHECK(edit_text(text, {DType::BF16}) ==
        R"({"dtype":"bfloat16","a_config":{"torch_dtype" : "bfloat16"},"b":{}})");
  CHECK(edit_text(text, {.dtype = DType::BF16, .keep_16_bit = true}) ==
        R"({"dtype":"bfloat16","a_config":{"torch_dtype" : "float16"},"b":{}})");
}

TEST_CASE("a byte order mark goes") { CHECK(edit_text("\xEF\xBB\xBF{}\r\n", {}) == "{}\r\n"); }

}  // namespace unquant
