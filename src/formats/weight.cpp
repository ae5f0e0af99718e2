#include "formats/weight.h"

#include <bit>
#include <cstring>

#include "formats/descriptors.h"
#include "tensor/byte_ranges.h"

namespace unquant {

std::optional<size_t> Scope::find(std::string_view name, std::string_view ending) const {
  const auto found = weights.position.find(name, ending);
  return found && !claimed[*found] ? found : std::nullopt;
}

void Weight::reset(size_t position) {
  position_ = position;
  if (!std::exchange(begun_, false)) return;  // Most tensors are passed over untouched.
  name = {};
  shape = {};
  recipe = {};
  prefers_f16 = false;
  dropped.clear();
  repaired.clear();
  findings.clear();
}

LayerSpec Weight::spec(std::string_view module) const {
  LayerSpec spec;
  for (const Family& family : families()) {
    if (family.describe_layer) family.describe_layer(scope_, module, spec);
  }
  return spec;
}

LayerSpec Weight::nvfp4_spec(std::string_view module) const {
  LayerSpec result = spec(module);
  for (const Family& family : families()) {
    if (family.describe_nvfp4) family.describe_nvfp4(scope_, result);
  }
  return result;
}

void Weight::begin(std::string_view dense_name, std::string_view ending) {
  name.reserve(dense_name.size() + ending.size());
  name.assign(dense_name).append(ending);
  recipe.parts.reserve(4);
  recipe.parts.push_back(&codes());
  scope_.claimed[position_] = true;
  begun_ = true;
}

const StoredTensor* Weight::peek(std::string_view stem, std::string_view ending) const {
  const auto found = scope_.find(stem, ending);
  return found ? scope_.weights.tensors[*found] : nullptr;
}

bool Weight::is_lost(std::string_view stem, std::string_view ending) const {
  const auto& lost = scope_.weights.unavailable;
  return !lost.empty() && lost.contains(std::string(stem).append(ending));
}

const StoredTensor* Weight::take(std::string_view stem, std::string_view ending) {
  if (const auto found = scope_.find(stem, ending)) {
    scope_.claimed[*found] = true;
    return recipe.parts.emplace_back(scope_.weights.tensors[*found]);
  }
  if (!is_lost(stem, ending)) return nullptr;
  refuse(Code::missing_part, "the index lists its part {}, but that shard cannot be read",
         quote(std::string(stem).append(ending)));
}

const StoredTensor& Weight::require(std::string_view stem, std::string_view ending) {
  if (const StoredTensor* part = take(stem, ending)) return *part;
  refuse(Code::missing_part, "its part {} is missing; is a shard missing?",
         quote(std::string(stem).append(ending)));
}

void Weight::share(const StoredTensor& part) {
  scope_.claim(part);
  recipe.parts.push_back(&part);
}

void Weight::drop(const StoredTensor* tensor) {
  if (!tensor) return;
  scope_.claim(*tensor);
  dropped.push_back(tensor);
}

void Weight::repair(OutputTensor tensor) {
  scope_.claim(tensor.first_codes());
  repaired.push_back(std::move(tensor));
}

void Weight::expect_type(const StoredTensor& part, bool (*accepts)(DType)) const {
  if (!accepts(part.dtype))
    refuse(Code::bad_layout, "{} has the wrong type, {}", quote(part.name), dtype_name(part.dtype));
}

void Weight::expect(const StoredTensor& part, bool (*accepts)(DType), const Shape& expected) const {
  expect_type(part, accepts);
  if (part.shape != expected) {
    refuse(contains(last_component(part.name), "scale") ? Code::scale_shape : Code::bad_layout,
           "{} has shape {}, but codes of {} need {}", quote(part.name), shape_text(part.shape),
           codes().type_text(), shape_text(expected));
  }
}

Shape Weight::unpacked_shape(u64 per_element) const {
  const Shape& packed = codes().shape;
  if (packed.size() < 2 || packed.back() > UINT64_MAX / per_element)
    refuse(Code::bad_layout, "packed codes cannot have the shape {}", shape_text(packed));
  return with_last_axes(packed, 1, {per_element * packed.back()});
}

void Weight::set_rows(const Coding& coding, Shape dense_shape) {
  // Empty codes can claim any shape, and a packed shape grows when it is unpacked.
  u64 bits = 64;
  for (const u64 size : dense_shape) {
    if (size != 0 && __builtin_mul_overflow(bits, size, &bits))
      refuse(Code::bad_layout, "its shape {} is absurd", shape_text(dense_shape));
  }
  shape = std::move(dense_shape);
  const size_t rank = shape.size();
  recipe.coding = coding;
  recipe.columns = rank > 0 ? shape[rank - 1] : 1;
  recipe.rows = rank > 1 ? shape[rank - 2] : 1;
  recipe.matrices = rank > 2 ? element_count(std::span(shape).first(rank - 2)) : 1;
  const u64 stored_rows = recipe.matrices * recipe.rows;
  recipe.pitch = stored_rows == 0 ? 0 : codes().bytes / stored_rows;
  recipe.matrix_pitch = recipe.rows * recipe.pitch;
}

Parameter& Weight::set_scales(const StoredTensor& scales, BlockSize block) {
  recipe.block_rows = block.rows;
  recipe.block_columns = block.columns;
  Parameter& grid = recipe.add_grid(Role::scale, scales);
  if (scales.dtype == DType::U8) grid.dtype = DType::F8_E8M0;
  return grid;
}

void Weight::add_matrix_values(Role role, const StoredTensor& values) {
  const bool stacked =
      shape.size() == 3 && values.rank() >= 1 && values.rank() <= 2 && values.shape[0] == shape[0];
  const u64 each = stacked && values.rank() == 2 ? values.shape[1] : 1;
  if (!is_dense_float(values.dtype) ||
      (values.elements() != 1 && !(stacked && (each == 1 || each == 2))))
    refuse(Code::scale_shape, "its global scale {} is {}, not one value for each matrix",
           quote(values.name), values.type_text());

  // Fused experts may have one global scale for gate and one for up, which are usually equal.
  const size_t width = dtype_width(values.dtype);
  const auto has_equal_pairs = [&](std::span<const u8> piece) {
    for (size_t i = 0; i < piece.size(); i += 2 * width) {
      if (std::memcmp(&piece[i], &piece[i + width], width) != 0) return false;
    }
    return true;
  };
  if (each == 2 && !all_pieces(values, has_equal_pairs))
    refuse(Code::unsupported,
           "{} gives an expert two different global scales, which is not supported",
           quote(values.name));
  Parameter& parameter = recipe.add_vector(role, values);
  parameter.matrices = values.elements() / each;
  parameter.columns = each;
}

void Weight::transpose() {
  recipe.transposed = !recipe.transposed;
  std::swap(shape[shape.size() - 2], shape.back());
}

void Weight::amend(std::string_view module) {
  for (const Family& family : families()) {
    if (family.amend) family.amend(*this, module);
  }
}

Shape block_grid(const Shape& weight, BlockSize block) {
  const size_t rank = weight.size();
  return with_last_axes(
      weight, 2,
      {ceil_div(weight[rank - 2], block.rows), ceil_div(weight[rank - 1], block.columns)});
}

Shape swizzled_shape(u64 rows, u64 columns) {
  return {round_up(rows, swizzle_rows), round_up(columns, swizzle_columns)};
}

std::string group_text(u64 group, u64 inputs) {
  return group >= inputs ? "per row" : fmt::format("group {}", group);
}

std::string block_text(const BlockSize& block, const Recipe& recipe) {
  if (block.rows == 1 && recipe.rows > 1) return group_text(block.columns, recipe.columns);
  if (block.rows >= recipe.rows && block.columns >= recipe.columns) return "per tensor";
  if (block.rows >= recipe.rows && block.columns == 1) return "per column";
  return fmt::format("block {}x{}", std::min(block.rows, recipe.rows),
                     std::min(block.columns, recipe.columns));
}

u64 find_group_size(const Weight& weight, u64 inputs, u64 groups) {
  if (groups <= 1) return whole_axis;
  const auto stated = stated_count(weight.about().group_size, "group_size");
  if (stated && ceil_div(inputs, *stated) == groups) return *stated;
  if ((!stated || weight.about().group_size_varies) && inputs % groups == 0 &&
      std::has_single_bit(inputs / groups))
    return inputs / groups;
  weight.refuse(Code::scale_shape, "{} inputs do not make {} groups of {}", inputs, groups,
                stated ? std::to_string(*stated) : "any usual size; pass the model's --config");
}

std::string assumption_flags(std::string_view key) {
  std::vector<std::string> flags;
  for (const std::string_view choice : vocabulary().assumptions) {
    if (choice.substr(0, choice.find('=')) == key)
      flags.push_back(fmt::format("--assume {}", choice));
  }
  return join(flags, " or ");
}

bool is_expert_stack(std::string_view name) {
  return module_of(name).ends_with("experts.") &&
         is_one_of(last_component(name),
                   {"gate_up_proj", "up_proj", "down_proj", "w13_weight", "w2_weight"});
}

PartNames part_names(const StoredTensor& codes) {
  constexpr std::string_view packed = "_packed";
  constexpr std::string_view weight = ".weight";
  const auto without = [](std::string_view name, std::string_view end) {
    return name.substr(0, name.size() - end.size());
  };
  const std::string_view name = codes.name;
  const std::string_view stem = name.ends_with(packed) ? without(name, packed) : name;
  const auto module = stem.ends_with(weight) ? std::optional(without(stem, weight)) : std::nullopt;
  if (stem == name) return {name, name, module};
  const bool stacked = codes.rank() == 3 && is_expert_stack(module.value_or(stem));
  if (!module && !stacked) return {name, name, std::nullopt};
  return {stem, stacked ? module.value_or(stem) : stem, module, true, stacked};
}

void begin_named(Weight& weight, const PartNames& names) {
  weight.begin(names.dense);
  const ExpertLayout* layout = weight.about().expert_layout();
  if (names.stacked_experts && layout && layout->transposed) {
    weight.report(Code::foreign_names,
                  "it is stacked [experts, out, in], and the dense model wants [experts, in, out]; "
                  "--allow foreign-names decodes it as it is, for you to transpose");
  }
}

const StoredTensor* take_table_scale(Weight& weight, std::string_view module,
                                     std::string_view ending) {
  constexpr std::string_view piece = "shard_";
  const std::string_view last = last_component(module);
  if (!last.starts_with(piece) || !is_digits(last.substr(piece.size()))) return nullptr;
  const std::string name = std::string(module_of(module)).append(ending);
  const StoredTensor* scale = weight.scope().weights.find(name);
  if (!scale && !weight.is_lost(name)) return nullptr;
  if (!weight.begun()) weight.begin(weight.codes().name);
  if (!scale) weight.require(name);
  weight.share(*scale);
  if (scale->elements() != 1) {
    weight.refuse(Code::scale_shape, "the pieces of a table can share only one value, but {} is {}",
                  quote(name), scale->type_text());
  }
  return scale;
}

}  // namespace unquant
