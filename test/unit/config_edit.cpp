#include "checkpoint/config_edit.h"

#include <array>

#include "support/catch.h"

namespace unquant {

TEST_CASE("a quantization key leaves with one comma, wherever it stands") {
  const std::array<std::string_view, 1> extra{"expert_dtype"};
  CHECK(edit_config(R"({"quantization":{},"a":1})", {}) == R"({"a":1})");
  CHECK(edit_config(R"({"a":1, "quantization":[{}], "b":2})", {}) == R"({"a":1, "b":2})");
  CHECK(edit_config("{\n \"a\": 1,\n \"expert_dtype\": \"fp4\"\n}", {{}, false, extra}) ==
        "{\n \"a\": 1\n}");
  CHECK(edit_config(R"({"quantization":1,"compression_config":null})", {}) == "{}");
  CHECK(edit_config(R"({"a":[0,{"quantization_config":{"b":"}"}}]})", {}) == R"({"a":[0,{}]})");
  CHECK(edit_config(R"({"\u0071uantization":1})", {}) == "{}");
}

TEST_CASE("only model configs are edited") {
  const ConfigEdit edit{DType::F16};
  CHECK(edit_config(R"({"a":{"quantization":1,"dtype":"float32","model_type":"x"}})", edit) ==
        R"({"a":{"dtype":"float16","model_type":"x"}})");
  CHECK(edit_config(R"({"a_config":{"quantization":1}})", edit) == R"({"a_config":{}})");
  const std::string others =
      R"({"labels":{"quantization":0,"quantization_config":1},"input":{"dtype":"float32"}})";
  CHECK(edit_config(others, edit) == others);
}

TEST_CASE("lookalikes stay") {
  const std::string text =
      R"({"a":"quantization","b":["dtype","float32"],"quantization_bit":4,"dtype":"int64"})";
  CHECK(edit_config(text, {DType::F16}) == text);
}

TEST_CASE("types are set where the config has them") {
  const std::string text = R"({"dtype":"fp8","a_config":{"torch_dtype" : "float16"},"b":{}})";
  CHECK(edit_config(text, {}) == text);
  CHECK(edit_config(text, {DType::BF16}) ==
        R"({"dtype":"bfloat16","a_config":{"torch_dtype" : "bfloat16"},"b":{}})");
  CHECK(edit_config(text, {.dtype = DType::BF16, .keep_16_bit = true}) ==
        R"({"dtype":"bfloat16","a_config":{"torch_dtype" : "float16"},"b":{}})");
}

TEST_CASE("a byte order mark goes") { CHECK(edit_config("\xEF\xBB\xBF{}\r\n", {}) == "{}\r\n"); }

}  // namespace unquant
