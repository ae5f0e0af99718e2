// How to encode one weight, as plain data. It is a recipe read backwards.
#pragma once

#include "kernels/encode/rounding.h"
#include "tensor/output_tensor.h"

namespace unquant {

/// Which groups get a new scale: those that need one, none, or all.
enum class ScaleMode : u8 { automatic, keep, fresh };

/// One stored weight of a reference, and where its new values are. A weight that the reference
/// stores dense has no scheme.
struct Encoding {
  /// Converting the reference would put `segment` of the weight into a tensor, whose new values are
  /// those of `dense`. Reading that backwards undoes whatever fused, transposed or cut the experts.
  struct Source {
    const Segment* segment;
    const OutputTensor* dense;
  };

  /// What the format stores in place of a value x.
  enum class Edit : u8 { none, plus_one, negated_exponential };

  std::string name;  ///< Its dense name, or the name of its codes if others share that.
  std::vector<Source> sources;
  DType dtype = DType::F32;  ///< The type in which the new values are read.
  ScaleMode mode = ScaleMode::automatic;
  Scheme scheme{};

  /// Without one, the recipe's tensors only say what a weight of zeros would have, and the mode is
  /// `fresh`.
  bool has_reference = true;

  /// If its global scale may move: the weights that servers fuse with it, itself among them. Those
  /// that share a global scale must go on doing so.
  std::span<const Encoding* const> siblings{};

  /// How the weight is stored, where the recipes of its sources read it in another order or type.
  const Recipe* own_recipe = nullptr;
  Edit edit = Edit::none;  ///< Only of a weight that is stored dense.

  const Recipe& recipe() const {
    return own_recipe ? *own_recipe : sources.front().segment->recipe;
  }
  bool is_in_blocks() const { return recipe().coding.packing == Packing::blocks; }
  const Parameter* scales() const { return recipe().find(Role::scale); }

  /// Null unless the scheme has two levels.
  const Parameter* global_scale() const {
    const Parameter* multiplier = recipe().find(Role::scale_multiplier);
    return multiplier ? multiplier : recipe().find(Role::scale_divisor);
  }

  /// For a finding about its new values.
  Location dense_location() const { return sources.front().dense->location(); }
};

/// Calls `visit(name, value)` for everything that decides the new bytes, as for a recipe.
void for_each_field(const Encoding& encoding, const auto& visit) {
  for_each_field(encoding.recipe(), visit);
  for (const auto& [segment, dense] : encoding.sources) {
    for_each_field(*dense, visit);
    for (const u64 number : {segment->first, segment->offset, segment->run, segment->stride,
                             segment->recipe.matrices, segment->recipe.columns})
      visit("source", number);
  }
  visit("dtype", static_cast<u64>(encoding.dtype));
  visit("edit", static_cast<u64>(encoding.edit));
  visit("mode", static_cast<u64>(encoding.mode));
  visit("fit", static_cast<u64>(encoding.scheme.fit));
  visit("searches", u64{encoding.scheme.searches});
  visit("top", u64{bits_of(encoding.scheme.alphabet.top)});
}

}  // namespace unquant
