// Recipes built by hand, with no format and no file.
#include "support/catch.h"
#include "support/reading.h"
#include "support/stored.h"
#include "tensor/byte_ranges.h"

namespace unquant::test {
namespace {

constexpr u64 rows = 6;
constexpr u64 columns = 64;

/// Signed bytes, with a scale for each block of 4 by 32.
struct Blocks {
  std::vector<i8> codes = ramp<i8>(rows * columns, -100);
  std::vector<float> scales{0.5F, 2, 3, -1};
  Stored stored{{{"scales", DType::F32, {2, 2}, raw_bytes(scales)},
                 {"global", DType::F32, {}, raw_bytes<float>({4})},
                 {"codes", DType::I8, {rows, columns}, raw_bytes(codes)}}};
  Recipe recipe{.format = "blocks",
                .parts = {&stored["codes"], &stored["scales"], &stored["global"]},
                .coding = {Element::signed_byte, Packing::stream, 8},
                .rows = rows,
                .columns = columns,
                .pitch = columns,
                .block_rows = 4,
                .block_columns = 32,
                .parameters = {}};

  Blocks() {
    recipe.add_grid(Role::scale, stored["scales"]);
    recipe.add_vector(Role::scale_divisor, stored["global"]);
  }
};

TEST_CASE_METHOD(Blocks, "a recipe decodes to its formula, however it is cut up") {
  std::vector<float> expected(rows * columns);
  for (u64 i = 0; i < expected.size(); ++i)
    expected[i] =
        static_cast<float>(codes[i]) * (scales[i / columns / 4 * 2 + i % columns / 32] / 4);
  for (const u64 memory : {u64{16}, u64{300}, MiB})
    CHECK(read_floats({"w", {rows, columns}, recipe}, limits_for(memory)) == expected);
}

TEST_CASE_METHOD(Blocks, "a recipe says which bytes a region needs") {
  std::vector<ByteRange> ranges;
  list_byte_ranges(recipe, {0, {4, 32, 2, 32}}, ranges);
  const auto relative = [](const ByteRange& range) {
    const auto& [offset, length, stride, count] = range.stripes;
    return fmt::format("{}: {} x {} at {}", range.tensor->name, count, length,
                       offset - range.tensor->offset);
  };
  REQUIRE(ranges.size() == 3);
  CHECK(relative(ranges[0]) == "codes: 2 x 32 at 288");
  CHECK(relative(ranges[1]) == "scales: 1 x 4 at 12");
  CHECK(relative(ranges[2]) == "global: 1 x 4 at 0");
  CHECK(stored.reads.empty());
}

TEST_CASE_METHOD(Blocks, "neighbouring parts come in one read, however small the chunks") {
  ReadLimits limits = limits_for(MiB);
  limits.chunk_rows = 1;
  read_floats({"w", {rows, columns}, recipe}, limits);
  REQUIRE(stored.reads.size() == 1);
  CHECK(stored.reads[0].bytes() == OutputTensor("w", {rows, columns}, recipe).stored_bytes());
}

TEST_CASE_METHOD(Blocks, "a recipe that would read outside its tensors is a bug") {
  CHECK_NOTHROW(check_recipe(recipe));
  SECTION("too many codes") { ++recipe.rows; }
  SECTION("too fine a grid") { recipe.block_rows = 2; }
  SECTION("rows wider than their pitch") { recipe.pitch = 32; }
  CHECK_THROWS_WITH(check_recipe(recipe), has_substring("parameter scales F32 [2, 2]"));
}

TEST_CASE_METHOD(Blocks, "a recipe is told from another by its data, not its label") {
  const std::string before = recipe_text(recipe);
  SECTION("a role") { recipe.parameters[1].role = Role::scale_multiplier; }
  SECTION("a layout") { recipe.parameters[0].layout = Layout::swizzled; }
  SECTION("a packing") { recipe.coding.offset = 1; }
  SECTION("a block") { recipe.block_rows = 5; }
  CHECK(recipe_text(recipe) != before);
}

}  // namespace
}  // namespace unquant::test
