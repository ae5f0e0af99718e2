#include "architecture/architecture.h"

#include "support/catch.h"

namespace unquant {

TEST_CASE("every row of the table of architectures can be found") {
  for (const Architecture& row : architectures()) {
    CAPTURE(row.model_type);
    CHECK(&find_architecture(row.model_type) == &row);
    if (!row.text_type.empty()) CHECK(find_architecture(row.text_type).gguf == row.gguf);
  }
}

TEST_CASE("a text model has the row of its whole, unless it has its own") {
  CHECK(find_architecture("llama4_text").model_type == "llama4");
  CHECK(find_architecture("gemma3_text").model_type == "gemma3_text");
  CHECK(find_architecture("novel_text").model_type.empty());
}

}  // namespace unquant
