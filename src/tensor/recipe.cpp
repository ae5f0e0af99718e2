#include "tensor/recipe.h"

#include <algorithm>
#include <cassert>
#include <numeric>

namespace unquant {

const Parameter* Recipe::find(Role role) const {
  const auto found = std::ranges::find(parameters, role, &Parameter::role);
  return found == parameters.end() ? nullptr : &*found;
}

Parameter& Recipe::add_grid(Role role, const StoredTensor& tensor) {
  return parameters.emplace_back(Parameter{role, &tensor, tensor.elements() == 1 ? 1 : matrices,
                                           ceil_div(rows, block_rows),
                                           ceil_div(columns, block_columns)});
}

Parameter& Recipe::add_vector(Role role, const StoredTensor& tensor) {
  return parameters.emplace_back(Parameter{role, &tensor});
}

Recipe plain_recipe(const StoredTensor& tensor) {
  Recipe recipe;
  recipe.parts = {&tensor};
  recipe.coding = coding_of(tensor.dtype);
  recipe.rows = 1;
  recipe.columns = tensor.bytes / dtype_width(tensor.dtype);
  recipe.matrix_pitch = recipe.pitch = tensor.bytes;
  return recipe;
}

void reshape(Recipe& recipe, u64 rows, u64 columns) {
  const bool one_row = recipe.matrices == 1 && recipe.rows == 1 && !recipe.transposed;
  if (!one_row || recipe.columns == columns || rows * columns == 0) return;
  assert(columns * recipe.coding.bits % 8 == 0);
  recipe.matrices = recipe.columns / (rows * columns);
  recipe.rows = rows;
  recipe.columns = columns;
  recipe.pitch = packed_bytes(recipe.coding, columns);
  recipe.matrix_pitch = rows * recipe.pitch;
  if (recipe.block_columns == whole_axis) return;

  // Blocks may cross the ends of rows, so the new grid is the coarsest that fits both.
  assert(recipe.matrices == 1);
  Parameter& scales = *std::ranges::find(recipe.parameters, Role::scale, &Parameter::role);
  scales.layout = Layout::flat_blocks;
  scales.block = recipe.block_columns;
  recipe.block_rows = 1;
  recipe.block_columns = std::gcd(scales.block, columns);
  scales.rows = rows;
  scales.columns = columns / recipe.block_columns;
}

std::string recipe_text(const Recipe& recipe) {
  std::string text = recipe.format;
  for_each_field(recipe, [&]<class Value>(const char* name, const Value& value) {
    if constexpr (std::is_same_v<Value, StoredTensor>) {
      text += fmt::format("; {} {} {}:", name, value.name, value.type_text());
    } else {
      text += fmt::format(" {}={}", name, value);
    }
  });
  return text;
}

}  // namespace unquant
