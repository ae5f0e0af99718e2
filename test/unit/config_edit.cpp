#include "checkpoint/config_edit.h"

#include "support/catch.h"

namespace unquant {

TEST_CASE("a quantization key leaves with one comma, wherever it stands") {
  CHECK(edit_config(R"({"quantization":{},"a":1})", {}) == R"({"a":1})");
  CHECK(edit_config(R"({"a":1, "quantization":[{}], "b":2})", {}) == R"({"a":1, "b":2})");
  CHECK(edit_config("{\n \"a\": 1,\n \"expert_dtype\": \"fp4\"\n}", {}) == "{\n \"a\": 1\n}");
  CHECK(edit_config(R"({"quantization":1,"compression_config":null})", {}) == "{}");
  CHECK(edit_config(R"({"a":[0,{"quantization_config":"}"}]})", {}) == R"({"a":[0,{}]})");
  CHECK(edit_config(R"({"\u0071uantization":1})", {}) == "{}");
}

TEST_CASE("lookalikes stay") {
  const std::string text = R"({"a":"quantization","b":["dtype","float32"],"quantization_bit":4})";
  CHECK(edit_config(text, {DType::F16}) == text);
}

TEST_CASE("types are set where the config has them") {
  const std::string text = R"({"dtype":"fp8","a":{"torch_dtype" : "float16"},"b":{}})";
  CHECK(edit_config(text, {}) == text);
  CHECK(edit_config(text, {DType::BF16}) ==
        R"({"dtype":"bfloat16","a":{"torch_dtype" : "bfloat16"},"b":{}})");
  CHECK(edit_config(text, {.dtype = DType::BF16, .keep_16_bit = true}) ==
        R"({"dtype":"bfloat16","a":{"torch_dtype" : "float16"},"b":{}})");
}

}  // namespace unquant
