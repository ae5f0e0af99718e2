// What a format family works with while it recognises one weight.
#pragma once

#include "formats/description.h"
#include "formats/recipe.h"

namespace unquant {

/// A set's tensors, and which of them are accounted for.
struct Scope {
  const WeightSet& weights;
  const Description& description;
  const FormatOptions& options;
  std::vector<bool> claimed;

  /// The position of `name` + `ending`, unless there is no such tensor or it is claimed.
  std::optional<size_t> find(std::string_view name, std::string_view ending) const;
  void claim(const StoredTensor& tensor) {
    claimed[weights.position.find(tensor.name).value()] = true;
  }
};

/// What a family makes of one weight. It is left untouched until `Module::begin`.
struct Draft {
  DenseTensor dense;
  std::vector<const StoredTensor*> dropped;  ///< Taken, but of no use to the dense model.
  std::vector<DenseTensor> companions;       ///< Other tensors that the family had to repair.
};

/// A stored tensor that may hold a weight's codes. A family that knows it calls `begin`, takes the
/// other parts, and fills in `dense`; or it refuses, and the parts taken so far go with it.
class Module {
 public:
  Module(Scope& scope, size_t position, Draft& draft)
      : codes(*scope.weights.tensors[position]),
        dense(draft.dense),
        scope_(scope),
        draft_(draft),
        position_(position) {}

  const StoredTensor& codes;
  DenseTensor& dense;

  const Description& description() const { return scope_.description; }
  const FormatOptions& options() const { return scope_.options; }
  const Scope& scope() const { return scope_; }

  /// The name of the codes without `suffix`, if it ends so.
  std::optional<std::string> prefix(std::string_view suffix) const {
    return strip_suffix(codes.name, suffix);
  }

  void begin(std::string dense_name);
  bool begun() const { return !dense.recipe.parts.empty(); }

  // These four are about the tensor `name` + `ending`.
  const StoredTensor* peek(std::string_view name, std::string_view ending = {}) const;
  /// Whether the index lists it, though it is not at hand.
  bool is_lost(std::string_view name, std::string_view ending = {}) const;
  const StoredTensor* take(std::string_view name, std::string_view ending = {});
  const StoredTensor& require(std::string_view name, std::string_view ending = {});
  void drop(const StoredTensor* tensor);
  void add_companion(DenseTensor tensor);

  /// Refuses the weight unless `part` has a type that `accepts` and this shape.
  void expect(const StoredTensor& part, bool (*accepts)(DType), const Shape& shape) const;

  /// Sets the dense shape and the geometry for codes whose stored rows are dense rows.
  void set_rows(const Coding& coding, Shape shape);

  /// Swaps the last two dense axes.
  void transpose();

  /// Folds in `pre_quant_scale`, which multiplies the layer's input at run time.
  void fold_input_scale(std::string_view prefix);

  /// The `format` that ComfyUI's metadata or marker gives module `prefix`; else empty.
  std::string comfy_format(std::string_view prefix) const;

  template <class... Args>
  [[noreturn]] void refuse(Code code, fmt::format_string<Args...> reason, Args&&... args) const {
    fail(code, {codes.file->path(), dense.name}, "{}: {}", quote(dense.name),
         fmt::format(reason, std::forward<Args>(args)...));
  }

 private:
  Scope& scope_;
  Draft& draft_;
  size_t position_;
};

/// A block size along an axis of `length`, in words: "128", or "all".
std::string group_text(u64 block, u64 length);

}  // namespace unquant
