// torchao's tensor subclasses, flattened for safetensors.
//
//   __metadata__.tensor_names   JSON: the list of dense names
//   __metadata__.A.B            JSON: {"_type": CLASS, "_data": attributes, "_tensor_data_names"}
//   A._B_qdata, A._B_scale, …   the parts that the last of these lists
//
//   Float8Tensor                             q * s
//   Int8Tensor, IntxUnpackedToInt8Tensor     (q - z) * s
//   Int4Tensor    signed nibbles             q * s + z, and both grids are stored transposed
//   MXTensor      FP8, or E2M1 nibbles       q * s, with E8M0 scales
//   NVFP4Tensor   E2M1 nibbles               q * (s * per_tensor_scale)
//
// The attribute `block_size` gives the grid. An `act_pre_scale` multiplies the layer's inputs, and
// so is folded into the columns.
//
// Defined by pytorch/ao, torchao/prototype/safetensors/, and each class's `dequantize`.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "formats/config_keys.h"
#include "formats/weight.h"
#include "tensor/byte_ranges.h"

namespace unquant::torchao {
namespace {

constexpr std::string_view list_key = "tensor_names";
constexpr std::string_view parts_key = "_tensor_data_names";
constexpr std::array weight_parts{"scale", "zero_point", "per_tensor_scale", "act_pre_scale"};

/// Null unless `text` is JSON.
Json parse_or_null(std::string_view text) {
  try {
    return Json::parse(std::string(text), {});
  } catch (const Error&) {
    return {};
  }
}

bool is_tensor_key(std::string_view value, const Metadata& metadata) {
  if (!metadata.contains(list_key)) return false;
  const Json entry = parse_or_null(value);
  return entry["_type"].string() == "Tensor" || entry.has(parts_key);
}

std::string part_name(std::string_view weight, std::string_view part) {
  return fmt::format("{}_{}_{}", module_of(weight), last_component(weight), part);
}

/// The quantized weights that the headers describe. A shard may describe only its own.
struct Catalogue {
  std::map<std::string, Json, std::less<>> entries;
  std::unordered_map<std::string, std::string> weight_of_part;

  explicit Catalogue(const Description& about) {
    // A self-contained file may have copied these keys from the file that it was made of.
    if (about.weights.container->is_self_contained) return;
    for (const auto* shards : {&about.weights.shards, &about.weights.borrowed_shards}) {
      for (const Shard& shard : *shards) add(shard.header.metadata);
    }
  }

  void add(const Metadata& metadata) {
    if (!metadata.contains(list_key)) return;
    for (const auto& [name, text] : metadata) {
      if (!contains(text, parts_key) || entries.contains(name)) continue;
      Json entry = parse_or_null(text);
      if (!entry[parts_key].is_array()) continue;
      weight_of_part.emplace(part_name(name, "qdata"), name);
      for (const Json& part : entry[parts_key].items())
        weight_of_part.emplace(part_name(name, part.string()), name);
      entries.emplace(name, std::move(entry));
    }
  }
};

std::string refusal(const Description& about) {
  const auto is_old = [](const StoredTensor* tensor) { return tensor->name.ends_with(":qdata"); };
  if (!about.weights.container->is_self_contained &&
      std::ranges::any_of(about.weights.tensors, is_old))
    return "torchao's older naming (P.weight:qdata)";
  if (about.metadata.contains(list_key) &&
      !parse_or_null(about.metadata_value(list_key)).is_array())
    return "a torchao header whose tensor_names is no JSON list";
  return {};
}

/// Makes the recipe of one weight that has been begun.
class Subclass {
 public:
  Subclass(Weight& weight, const Json& entry)
      : weight_(weight), type_(entry["_type"].string()), attributes_(entry["_data"]) {
    take_parts(entry[parts_key]);
  }

  void recognize() {
    const Setter set_recipe = find_setter();  // First, as other classes have other parts.
    if (!missing_.empty()) weight_.require(missing_);
    (this->*set_recipe)();
    fold_input_scale();
    refuse_what_is_unknown();
  }

 private:
  using Setter = void (Subclass::*)();

  Setter find_setter() const {
    if (type_ == "Float8Tensor") return &Subclass::set_fp8;
    if (type_ == "Int8Tensor" || type_ == "IntxUnpackedToInt8Tensor") return &Subclass::set_int8;
    if (type_ == "Int4Tensor") return &Subclass::set_int4;
    if (type_ == "MXTensor") return &Subclass::set_mx;
    if (type_ == "NVFP4Tensor") return &Subclass::set_nvfp4;
    weight_.refuse(Code::unsupported,
                   "torchao's {} is not supported; {}, or save it with int4_packing_format "
                   "'plain' if it is int4",
                   quote(type_), other_release_advice);
  }

  /// Takes every listed part up front, so that all of them go with the weight if it is refused.
  void take_parts(const Json& listed) {
    if (std::string codes = part_name(weight_.name, "qdata"); codes != weight_.codes().name)
      missing_ = std::move(codes);
    for (const Json& item : listed.items()) {
      const std::string_view part = item.string();
      const std::string name = part_name(weight_.name, part);
      if (name == weight_.codes().name) continue;
      if (part.starts_with("act_") && part != "act_pre_scale" && weight_.peek(name)) {
        weight_.drop(weight_.peek(name));
      } else if (const StoredTensor* stored = weight_.take(name)) {
        parts_.emplace(part, stored);
      } else {
        missing_ = name;
      }
    }
    for (const char* part : weight_parts) {
      if (const StoredTensor* stray = weight_.take(part_name(weight_.name, part)))
        weight_.refuse(Code::bad_layout,
                       "{} lies beside it, but the header does not list that part",
                       quote(stray->name));
    }
  }

  const StoredTensor* use(std::string_view part) {
    const auto found = parts_.extract(part);
    return found ? found.mapped() : nullptr;
  }

  const StoredTensor& need(std::string_view part) {
    const StoredTensor* stored = use(part);
    return stored ? *stored : weight_.require(part_name(weight_.name, part));
  }

  void set_codes(bool type_fits, const Coding& coding, std::string_view words) {
    const StoredTensor& codes = weight_.codes();
    if (!type_fits || codes.rank() < 2)
      weight_.refuse(Code::bad_layout, "a {} cannot have codes of {}", type_, codes.type_text());
    weight_.set_rows(coding, weight_.unpacked_shape(coding.bits == 4 ? 2 : 1));
    read_block();
    weight_.recipe.format =
        fmt::format("torchao {}, {}", words, block_text(block_, weight_.recipe));
  }

  void read_block() {
    const Json& stated = attributes_["block_size"];
    const Shape& shape = weight_.shape;
    Shape sides;
    for (const Json& side : stated.items()) sides.push_back(side.count().value_or(0));
    if (!stated.is_array()) {
      sides.assign(shape.size(), 1);
      sides.back() = stated.count().value_or(0);
    }
    if (sides.size() != shape.size() || std::ranges::count(sides, 0) > 0)
      weight_.refuse(Code::scale_shape, "its block_size is {}, which is no block of a weight of {}",
                     stated.text(), shape_text(shape));
    for (size_t i = 0; i < shape.size(); ++i) grid_.push_back(ceil_div(shape[i], sides[i]));
    block_ = {sides[sides.size() - 2], sides.back()};

    grid_matrices_ = element_count(std::span(grid_).first(grid_.size() - 2));
    if (grid_matrices_ != 1 && grid_matrices_ != weight_.recipe.matrices)
      weight_.refuse(Code::unsupported,
                     "its block_size {} takes in some of its matrices, which is not supported",
                     stated.text());
  }

  /// Checks the shape of a grid, allowing for releases that leave out axes of length 1.
  void expect_grid(const StoredTensor& part, bool (*accepts)(DType), const Shape& grid) const {
    weight_.expect_type(part, accepts);
    const auto squeezed = [](Shape shape) {
      std::erase(shape, 1);
      return shape;
    };
    if (part.rank() == grid.size() ? part.shape == grid : squeezed(part.shape) == squeezed(grid))
      return;
    weight_.refuse(Code::scale_shape, "{} has shape {}, but a block_size of {} needs {}",
                   quote(part.name), shape_text(part.shape), attributes_["block_size"].text(),
                   shape_text(grid));
  }

  Parameter& add_grid(Role role, const StoredTensor& part) {
    Parameter& grid = role == Role::scale ? weight_.set_scales(part, block_)
                                          : weight_.recipe.add_grid(role, part);
    grid.matrices = grid_matrices_;
    return grid;
  }

  Parameter& add_plain_grid(Role role, const StoredTensor& part, bool (*accepts)(DType)) {
    expect_grid(part, accepts, grid_);
    return add_grid(role, part);
  }

  /// Adds the block scales of an MX or NVFP4 weight, which are bytes and may be swizzled.
  Parameter& add_block_scales(bool (*accepts)(DType)) {
    const StoredTensor& scales = need("scale");
    if (stated_flag(attributes_["is_swizzled_scales"], "is_swizzled_scales") != true)
      return add_plain_grid(Role::scale, scales, accepts);

    // The tiles run on from one matrix into the next.
    Recipe& recipe = weight_.recipe;
    if (recipe.rows % swizzle_rows != 0) {
      recipe.rows *= std::exchange(recipe.matrices, 1);
      grid_matrices_ = 1;
    }
    weight_.expect_type(scales, accepts);
    const Shape tiled = swizzled_shape(recipe.matrices * recipe.rows, grid_.back());
    if (block_.rows != 1 || grid_matrices_ != recipe.matrices ||
        checked_product(tiled) != scales.elements())
      weight_.refuse(Code::scale_shape, "{} is {}, but a block_size of {} needs tiles that fill {}",
                     quote(scales.name), shape_text(scales.shape), attributes_["block_size"].text(),
                     shape_text(tiled));
    recipe.format += ", tiled scales";
    Parameter& grid = add_grid(Role::scale, scales);
    grid.layout = Layout::swizzled;
    return grid;
  }

  void set_fp8_codes(bool type_fits, std::string_view kind) {
    const DType type = weight_.codes().dtype;
    set_codes(type_fits && is_fp8(type), coding_of(type),
              fmt::format("{} {}", kind, lowercase(split(dtype_name(type), '_').back())));
    weight_.recipe.scale_rule = ScaleRule::positive;
  }

  void set_fp4_codes(std::string_view words) {
    set_codes(weight_.codes().dtype == DType::U8, {Element::e2m1, Packing::stream, 4}, words);
  }

  void set_fp8() {
    set_fp8_codes(true, "fp8");
    add_plain_grid(Role::scale, need("scale"), is_dense_float);
  }

  void set_int8() {
    set_codes(weight_.codes().dtype == DType::I8, {Element::signed_byte, Packing::stream, 8},
              type_ == "Int8Tensor" ? "int8" : "intx");
    add_plain_grid(Role::scale, need("scale"), is_dense_float);
    if (const StoredTensor* zeros = use("zero_point"))
      add_plain_grid(Role::zero_point, *zeros, is_signed_integer);
  }

  void set_int4() {
    const DType type = weight_.codes().dtype;
    set_codes(type == DType::I8 || type == DType::U8, {Element::signed_nibble, Packing::stream, 4},
              "int4");
    const Json& stated = attributes_["shape"];
    const auto size_of = [](const Json& size) { return size.count().value_or(0); };
    if (stated.is_set() && !std::ranges::equal(stated.items(), weight_.shape, {}, size_of))
      weight_.refuse(Code::bad_layout, "its shape is given as {}, but its codes make {}",
                     stated.text(), shape_text(weight_.shape));

    const Shape transposed = with_last_axes(grid_, 2, {grid_.back(), grid_[grid_.size() - 2]});
    for (const auto& [role, name] : {std::pair(Role::scale, "scale"), {Role::bias, "zero_point"}}) {
      const StoredTensor& part = need(name);
      expect_grid(part, is_dense_float, transposed);
      add_grid(role, part).layout = Layout::columns;
    }
  }

  void set_mx() {
    // A type that torch lacks is written as a bare string.
    const Json& stated = attributes_["elem_dtype"];
    const std::string_view element = stated["_data"].otherwise(stated).string();
    const DType type = weight_.codes().dtype;
    if (element == "float4_e2m1fn_x2") {
      set_fp4_codes("mxfp4");
    } else if (element == "float8_e4m3fn" || element == "float8_e5m2") {
      set_fp8_codes(type == (element == "float8_e5m2" ? DType::F8_E5M2 : DType::F8_E4M3), "mxfp8");
    } else {
      weight_.refuse(Code::unsupported, "torchao's MXTensor of {} is not supported; {}",
                     quote(element), other_release_advice);
    }
    add_block_scales(is_exponent);
  }

  void set_nvfp4() {
    set_fp4_codes("nvfp4");
    add_block_scales([](DType type) { return type == DType::F8_E4M3 || type == DType::U8; }).dtype =
        DType::F8_E4M3;
    const StoredTensor* global = use("per_tensor_scale");
    if (!global) return;
    const u64 count = global->elements() == 1 ? 1 : weight_.recipe.matrices;
    weight_.expect_type(*global, is_dense_float);
    if (global->elements() != count)
      weight_.refuse(Code::scale_shape, "its global scale {} is {}, not one value for each grid",
                     quote(global->name), global->type_text());
    Parameter& values = weight_.recipe.add_vector(Role::scale_multiplier, *global);
    values.matrices = count;
    values.columns = 1;
  }

  void fold_input_scale() {
    const StoredTensor* factors = use("act_pre_scale");
    if (!factors) return;
    const u64 inputs = weight_.recipe.columns;
    weight_.expect(*factors, is_dense_float,
                   factors->rank() == 2 ? Shape{1, inputs} : Shape{inputs});
    weight_.recipe.format += ", act_pre_scale folded in";
    weight_.recipe.add_vector(Role::column_factor, *factors);
  }

  void refuse_what_is_unknown() const {
    if (!parts_.empty())
      weight_.refuse(Code::unsupported, "a {} with the part {} is not supported", type_,
                     quote(parts_.begin()->first));
    const bool swizzled = weight_.recipe.find(Role::scale)->layout == Layout::swizzled;
    for (const auto& [key, value] : attributes_.members()) {
      if (value.is_set() && implies_layout(key) && !(swizzled && key == "is_swizzled_scales"))
        weight_.refuse(Code::unsupported, "a {} whose {} is {} is not supported", type_, quote(key),
                       value.text());
    }
  }

  Weight& weight_;
  std::string_view type_;
  const Json& attributes_;
  std::map<std::string_view, const StoredTensor*> parts_;  // Those that have not been used yet.
  std::string missing_;  // The name of a part that should be there, if any is not.
  BlockSize block_{};
  Shape grid_;
  u64 grid_matrices_ = 1;
};

void recognize(Weight& weight) {
  const std::string& name = weight.codes().name;
  const std::string_view last = last_component(name);
  if (!last.starts_with('_')) return;
  const auto& catalogue = weight.about().derived<Catalogue>();
  const auto owner = catalogue.weight_of_part.find(name);
  if (owner == catalogue.weight_of_part.end()) {
    const auto parameter = strip_suffix(last.substr(1), "_qdata");
    if (!parameter) return;
    weight.begin(module_of(name), *parameter);
    for (const char* part : weight_parts) weight.take(part_name(weight.name, part));
    weight.refuse(Code::unsupported,
                  "it has torchao's names, but no header says how it is quantized; use the files "
                  "as torchao saved them, with their metadata");
  }

  const std::string codes = part_name(owner->second, "qdata");
  if (name != codes && weight.peek(codes)) return;  // The codes will take this part later.
  weight.begin(owner->second);
  Subclass(weight, catalogue.entries.at(owner->second)).recognize();
}

/// Reports weights that a header describes, but of which no part is stored.
void review(const Scope& scope, std::span<const OutputTensor> /*weights*/,
            std::vector<Finding>& findings) {
  if (scope.weights.extent != WeightSet::Extent::whole) return;
  for (const auto& [name, entry] : scope.about.derived<Catalogue>().entries) {
    const auto is_stored = [&, &weight = name](const Json& part) {
      return scope.weights.find(part_name(weight, part.string())) != nullptr;
    };
    if (scope.weights.find(name) || std::ranges::any_of(entry[parts_key].items(), is_stored))
      continue;
    findings.push_back(make_finding(Code::missing_part, {scope.about.location().file, name},
                                    "{}: its part {} is missing, as are the others; is a shard "
                                    "missing?",
                                    quote(name), quote(part_name(name, "qdata"))));
  }
}

}  // namespace

Family family() {
  return {
      .name = "torchao",
      .summary = "FP8, 8-bit and 4-bit integers, MXFP8, MXFP4 and NVFP4",
      .methods = {"torchao"},
      .keys = {.harmless = {"quant_type", "quant_type_kwargs", "include_input_output_embeddings",
                            "untie_embedding_weights"}},
      .metadata_keys = {{list_key}},
      .is_own_metadata = is_tensor_key,
      .refusal = refusal,
      .recognize = recognize,
      .review = review,
  };
}

}  // namespace unquant::torchao
