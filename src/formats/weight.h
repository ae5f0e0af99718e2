// What a family works with while it recognises one weight, and the names that several share.
#pragma once

#include <algorithm>

#include "formats/description.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// A set's tensors, and which of them are accounted for.
struct Scope {
  const WeightSet& weights;
  const Description& about;
  const FormatOptions& options;
  std::vector<bool> claimed = std::vector<bool>(weights.tensors.size());
  bool found_quantized = false;  ///< Whether a convention or a flag has matched a weight yet.
  bool has_fp8 = std::ranges::any_of(weights.tensors,
                                     [](const auto* tensor) { return is_fp8(tensor->dtype); });

  bool has_quantized_weights() const { return found_quantized || has_fp8; }

  /// The position of `name` + `ending`, unless there is no such tensor or it is claimed.
  std::optional<size_t> find(std::string_view name, std::string_view ending) const;
  void claim(const StoredTensor& tensor) {
    claimed[weights.position.find(tensor.name).value()] = true;
  }

  void for_each_unclaimed(const auto& visit) const {
    for (size_t i = 0; i < weights.tensors.size(); ++i) {
      if (!claimed[i]) visit(*weights.tensors[i]);
    }
  }
};

/// The choices in storing NVFP4 that names and shapes do not show.
struct Nvfp4Layout {
  enum class ScaleOrder : u8 { rows, swizzled, unstated };

  std::string_view producer;  ///< The producer's name, for messages.
  bool high_nibble_first = false;
  ScaleOrder scales = ScaleOrder::rows;
  bool global_scale_divides = false;
};

/// Rows that were quantized in equal parts, so that blocks start afresh in each.
struct RowParts {
  u64 count = 1;
  bool even_if_one_grid_fits = false;
  std::string continues{};  ///< The weight whose part i is followed directly by part i of this one.
};

/// What producers say of one module, in terms that any format can use.
struct LayerSpec {
  bool labelled = false;             ///< Its format is named, so no other may be assumed.
  std::optional<DType> fp8_element;  ///< It is FP8 of this type, even if its bytes are typed U8.
  bool swizzled_mx_scales = false;  ///< It has a scale for each 32 columns, and those are swizzled.
  std::optional<Nvfp4Layout> nvfp4;
  bool needs_scale = false;        ///< It cannot be plain FP8.
  bool column_scales = false;      ///< A vector of scales runs along its columns.
  std::optional<BlockSize> block;  ///< Of FP8, in place of the config's.
  RowParts row_parts;
  std::optional<u64> e5m3_group;  ///< How many FP4 codes share an unsigned E5M3 scale.
  std::string_view nvfp4_hint;    ///< For the message, if the layout is missing or unstated.
};

/// A stored tensor that may hold a weight's codes, or be a dense one that a quantizer has altered.
/// A family that knows it calls `begin`, takes the other parts, and fills in the recipe; or it
/// refuses, and the parts taken so far go with it.
class Weight {
 public:
  explicit Weight(Scope& scope) : scope_(scope) {}

  /// Starts afresh on the tensor at `position` in the set.
  void reset(size_t position);

  // The result.
  std::string name;
  Shape shape;
  Recipe recipe;
  bool prefers_f16 = false;  ///< The format is defined in F16, so `--dtype auto` picks that.
  std::vector<const StoredTensor*> dropped;  ///< Taken, but of no use to the dense model.
  std::vector<OutputTensor> repaired;        ///< Other tensors that had to change with this one.

  std::vector<Finding> findings;  ///< Findings that do not prevent decoding.

  const StoredTensor& codes() const { return *scope_.weights.tensors[position_]; }
  const Scope& scope() const { return scope_; }
  const Description& about() const { return scope_.about; }
  const FormatOptions& options() const { return scope_.options; }

  /// The name of the codes without `suffix`, if it ends so.
  std::optional<std::string_view> module(std::string_view suffix) const {
    const std::string_view whole = codes().name;
    if (!whole.ends_with(suffix)) return std::nullopt;
    return whole.substr(0, whole.size() - suffix.size());
  }

  /// What the producers say of `module`.
  LayerSpec spec(std::string_view module) const;
  LayerSpec nvfp4_spec(std::string_view module) const;

  void begin(std::string_view dense_name, std::string_view ending = {});
  bool begun() const { return begun_; }

  // `peek`, `is_lost`, `take` and `require` look for the unclaimed tensor `stem` + `ending`.
  const StoredTensor* peek(std::string_view stem, std::string_view ending = {}) const;
  /// Whether the index lists it, though it is not at hand.
  bool is_lost(std::string_view stem, std::string_view ending = {}) const;
  const StoredTensor* take(std::string_view stem, std::string_view ending = {});
  const StoredTensor& require(std::string_view stem, std::string_view ending = {});

  /// Takes a part that other weights may have taken too.
  void share(const StoredTensor& part);
  void drop(const StoredTensor* tensor);
  void repair(OutputTensor tensor);

  /// Refuses the weight unless `part` has a type that `accepts` and this shape.
  void expect(const StoredTensor& part, bool (*accepts)(DType), const Shape& expected) const;
  void expect_type(const StoredTensor& part, bool (*accepts)(DType)) const;

  /// The shape of codes that have `per_element` in each element of a matrix.
  Shape unpacked_shape(u64 per_element) const;

  /// Sets the dense shape and the geometry for codes whose stored rows are dense rows.
  void set_rows(const Coding& coding, Shape dense_shape);

  /// Sets the block of codes that shares a scale, and adds the scales. Returns them for amending.
  Parameter& set_scales(const StoredTensor& scales, BlockSize block);

  /// Adds a parameter with one value, or with one for each matrix.
  void add_matrix_values(Role role, const StoredTensor& values);

  /// Swaps the last two dense axes.
  void transpose();

  /// Lets every family take up its optional parts of `module`.
  void amend(std::string_view module);

  template <class... Args>
  void report(Code code, fmt::format_string<Args...> message, Args&&... args) {
    findings.push_back(make_finding(code, {codes().file->path(), name}, "{}: {}", quote(name),
                                    fmt::format(message, std::forward<Args>(args)...)));
  }

  template <class... Args>
  [[noreturn]] void refuse(Code code, fmt::format_string<Args...> reason, Args&&... args) const {
    fail(code, {codes().file->path(), name}, "{}: {}", quote(name),
         fmt::format(reason, std::forward<Args>(args)...));
  }

 private:
  Scope& scope_;
  size_t position_ = 0;
  bool begun_ = false;
};

template <DType wanted>
bool is_dtype(DType dtype) {
  return dtype == wanted;
}

/// E8M0, which most files label U8.
inline bool is_exponent(DType dtype) { return dtype == DType::U8 || dtype == DType::F8_E8M0; }

/// The shape of a grid that has a cell for each `block` of a weight with at least two axes.
Shape block_grid(const Shape& weight, BlockSize block);

/// The shape in which a grid of `rows` by `columns` is stored when it is swizzled.
Shape swizzled_shape(u64 rows, u64 columns);

/// What shares a scale, in words: "group 128" or "per row".
std::string group_text(u64 group, u64 inputs);

/// Like `group_text`, but may also give "per tensor", "per column" or "block 128x128".
std::string block_text(const BlockSize& block, const Recipe& recipe);

/// For integer weights with a scale for each group of inputs: how many of `inputs` each has.
u64 find_group_size(const Weight& weight, u64 inputs, u64 groups);

/// What to do about a format that is not supported.
inline constexpr std::string_view other_release_advice =
    "use the model's dense release, or one in a format that 'unquant --help' lists";

/// Lists the choices for `key` in a message: "--assume KEY=a or --assume KEY=b".
std::string assumption_flags(std::string_view key);

// Conventions in naming a weight's parts that several formats share.

/// P.weight, for a tensor P.NAME.
inline std::string weight_beside(std::string_view name) {
  return std::string(module_of(name)) + "weight";
}

/// The names that go with codes called STEM or STEM_packed. The other parts are STEM + "_scale"
/// and so on.
struct PartNames {
  std::string_view stem;
  std::string_view dense;                  ///< The stem, but stacked experts have no ".weight".
  std::optional<std::string_view> module;  ///< If the stem is MODULE.weight.
  bool packed = false;
  bool stacked_experts = false;
};

PartNames part_names(const StoredTensor& codes);

/// Whether `name` is that of a tensor that holds all of a layer's experts.
bool is_expert_stack(std::string_view name);

/// Begins `weight` under its dense name, and warns if the model wants its experts the other way
/// round.
void begin_named(Weight& weight, const PartNames& names);

/// A huge table may be split into M.shard_0, M.shard_1 and so on, which share the one-value scale
/// M + `ending`. Takes that scale, if `module` is such a piece and there is one.
const StoredTensor* take_table_scale(Weight& weight, std::string_view module,
                                     std::string_view ending);

}  // namespace unquant
