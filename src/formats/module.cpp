#include "formats/module.h"

#include "formats/side_tensors.h"

namespace unquant {

std::optional<size_t> Scope::find(std::string_view name, std::string_view ending) const {
  const auto found = weights.position.find(name, ending);
  return found && !claimed[*found] ? found : std::nullopt;
}

void Module::begin(std::string dense_name) {
  dense.name = std::move(dense_name);
  dense.recipe.parts.reserve(4);
  dense.recipe.parts.push_back(&codes);
  scope_.claimed[position_] = true;
}

const StoredTensor* Module::peek(std::string_view name, std::string_view ending) const {
  const auto found = scope_.find(name, ending);
  return found ? scope_.weights.tensors[*found] : nullptr;
}

bool Module::is_lost(std::string_view name, std::string_view ending) const {
  const auto& lost = scope_.weights.unavailable;
  return !lost.empty() && lost.contains(std::string(name).append(ending));
}

const StoredTensor* Module::take(std::string_view name, std::string_view ending) {
  if (const auto found = scope_.find(name, ending)) {
    scope_.claimed[*found] = true;
    return dense.recipe.parts.emplace_back(scope_.weights.tensors[*found]);
  }
  if (!is_lost(name, ending)) return nullptr;
  refuse(Code::missing_part, "the index lists its part {}, but that shard cannot be read",
         quote(std::string(name).append(ending)));
}

const StoredTensor& Module::require(std::string_view name, std::string_view ending) {
  if (const StoredTensor* part = take(name, ending)) return *part;
  refuse(Code::missing_part, "its part {} is missing; is a shard missing?",
         quote(std::string(name).append(ending)));
}

void Module::drop(const StoredTensor* tensor) {
  if (!tensor) return;
  scope_.claim(*tensor);
  draft_.dropped.push_back(tensor);
}

void Module::add_companion(DenseTensor tensor) {
  scope_.claim(tensor.recipe.codes());
  draft_.companions.push_back(std::move(tensor));
}

void Module::expect(const StoredTensor& part, bool (*accepts)(DType), const Shape& shape) const {
  if (!accepts(part.dtype)) {
    refuse(Code::bad_layout, "{} has the wrong type, {}", quote(part.name), dtype_name(part.dtype));
  }
  if (part.shape != shape) {
    refuse(contains(last_component(part.name), "scale") ? Code::scale_shape : Code::bad_layout,
           "{} has shape {}, but codes of {} need {}", quote(part.name), shape_text(part.shape),
           codes.type_text(), shape_text(shape));
  }
}

void Module::set_rows(const Coding& coding, Shape shape) {
  // Empty codes can claim any shape, and a packed shape grows when it is unpacked.
  Shape occupied = shape;
  std::erase(occupied, 0);
  if (!checked_product(occupied, 64))
    refuse(Code::bad_layout, "its shape {} is absurd", shape_text(shape));

  Recipe& recipe = dense.recipe;
  const size_t rank = shape.size();
  recipe.coding = coding;
  recipe.columns = rank > 0 ? shape[rank - 1] : 1;
  recipe.rows = rank > 1 ? shape[rank - 2] : 1;
  recipe.matrices = rank > 2 ? element_count(std::span(shape).first(rank - 2)) : 1;
  const u64 stored_rows = recipe.matrices * recipe.rows;
  recipe.pitch = stored_rows == 0 ? 0 : codes.bytes / stored_rows;
  dense.shape = std::move(shape);
}

void Module::transpose() {
  dense.recipe.transposed = !dense.recipe.transposed;
  std::swap(dense.shape[dense.shape.size() - 2], dense.shape.back());
}

void Module::fold_input_scale(std::string_view prefix) {
  const StoredTensor* factors = take(prefix, ".pre_quant_scale");
  if (!factors) return;
  expect(*factors, is_dense_float, {dense.shape.empty() ? 1 : dense.shape.back()});
  if (dense.recipe.columns != factors->elements()) {
    refuse(Code::unsupported, "pre_quant_scale cannot be folded into this layout");
  }
  dense.recipe.format += ", pre_quant_scale folded in";
  dense.recipe.load_column_factors = [factors](u64 first, std::span<float> out) {
    read_floats(*factors, first, out);
  };
}

std::string Module::comfy_format(std::string_view prefix) const {
  if (!description().comfy) return {};
  const Json& layer = description().comfy_layer(prefix);
  if (!layer.is_null()) return std::string(layer["format"].otherwise(layer).string());
  const StoredTensor* marker = scope_.weights.find(fmt::format("{}.comfy_quant", prefix));
  return marker ? std::string(read_json(*marker)["format"].string()) : std::string();
}

std::string group_text(u64 block, u64 length) {
  return block >= length ? "all" : std::to_string(block);
}

}  // namespace unquant
