// NVFP4: E2M1 nibbles, an E4M3 scale s for each 16 along a row, and one F32 scale g over those.
//
//   P.weight           U8 [N, K/2]      or P.weight_packed
//   P.weight_scale     E4M3 [N, K/16]   or for another group size, if the config states one
//   P.weight_scale_2   F32 []           W = q * (s * g); or P.weight_global_scale: W = q * (s / g)
//
// Under the names P.weight and P.weight_scale_2, producers differ in the order of the nibbles and
// of the scales, and the shapes seldom show which. So a producer's family, or the user, must say.
//
// Defined by NVIDIA/Model-Optimizer, modelopt/torch/quantization/qtensor/nvfp4_tensor.py.
#include <algorithm>

#include "formats/schemes.h"
#include "formats/weight.h"

namespace unquant::nvfp4 {
namespace {

using Order = Nvfp4Layout::ScaleOrder;

constexpr u64 usual_group = 16;
constexpr Nvfp4Layout packed_layout{.producer = "compressed-tensors", .global_scale_divides = true};

/// The shape of the scales for codes of shape `packed`.
Shape grid_shape(const Shape& packed, u64 group, Order order) {
  Shape grid{packed[packed.size() - 2], ceil_div(2 * packed.back(), group)};
  if (order == Order::swizzled) grid = swizzled_shape(grid[0], grid[1]);
  return with_last_axes(packed, 2, {grid[0], grid[1]});
}

/// The group sizes that explain the scales' shape. One that the config states beats the usual 16.
std::vector<u64> fitting_groups(const Description& about, const Shape& packed, const Shape& scales,
                                Order order) {
  const auto fits = [&](u64 group) { return grid_shape(packed, group, order) == scales; };
  std::vector<u64> groups;
  std::ranges::copy_if(about.fp4_groups, std::back_inserter(groups), fits);
  if (groups.empty() && fits(usual_group)) groups.push_back(usual_group);
  return groups;
}

/// The one order that fits, if only one does. A grid of whole tiles has the same shape either way.
Order order_by_shape(const Description& about, const Shape& packed, const Shape& scales) {
  const bool rows = !fitting_groups(about, packed, scales, Order::rows).empty();
  const bool swizzled = !fitting_groups(about, packed, scales, Order::swizzled).empty();
  return rows == swizzled ? Order::unstated : rows ? Order::rows : Order::swizzled;
}

/// An exporter swizzles every layer or none, so one telling shape speaks for the whole set.
struct OrderOfSet {
  Order order = Order::unstated;

  explicit OrderOfSet(const Description& about) {
    std::set<Order> shown;
    for (const StoredTensor* codes : about.weights.tensors) {
      if (codes->dtype != DType::U8 || codes->rank() < 2) continue;
      if (const StoredTensor* scales = about.weights.find(codes->name + "_scale");
          scales && scales->dtype == DType::F8_E4M3)
        shown.insert(order_by_shape(about, codes->shape, scales->shape));
    }
    shown.erase(Order::unstated);
    if (shown.size() == 1) order = *shown.begin();
  }
};

Nvfp4Layout choose_layout(Weight& weight, std::string_view module, const StoredTensor& scales) {
  const LayerSpec spec = weight.nvfp4_spec(module);
  if (!spec.nvfp4) {
    weight.refuse(
        Code::ambiguous_layout,
        "NVFP4 has several layouts with these names and shapes, and nothing says which this is{}; "
        "if you know what wrote it, pass {}",
        spec.nvfp4_hint, assumption_flags("nvfp4"));
  }
  Nvfp4Layout layout = *spec.nvfp4;
  if (layout.scales == Order::unstated)
    layout.scales = order_by_shape(weight.about(), weight.codes().shape, scales.shape);
  if (layout.scales == Order::unstated) layout.scales = weight.about().derived<OrderOfSet>().order;
  if (layout.scales == Order::unstated) {
    layout.scales = Order::rows;
    weight.report(Code::unstated_layout,
                  "its exporter does not record whether it tiled the scales; {}", spec.nvfp4_hint);
  }
  return layout;
}

void check_codes(const Weight& weight, const StoredTensor& scales) {
  if (scales.dtype != DType::F8_E4M3 && scales.dtype != DType::U8) {
    weight.refuse(
        Code::unsupported,
        "it has NVFP4's names, but its block scales are {}, as in no format that is supported",
        dtype_name(scales.dtype));
  }
  const Shape& packed = weight.codes().shape;
  if (packed.size() == 3 && scales.shape == Shape{packed[0], packed[1] / 8, packed[2]})
    weight.refuse(Code::unsupported, "NVFP4 packed along the middle axis is not supported");
}

u64 find_group(const Weight& weight, const StoredTensor& scales, Order order) {
  const Shape& packed = weight.codes().shape;
  const std::vector<u64> groups = fitting_groups(weight.about(), packed, scales.shape, order);
  if (groups.empty())
    weight.expect(
        scales, [](DType) { return true; }, grid_shape(packed, usual_group, order));
  // Groups that each cover a whole row mean the same.
  if (groups.size() > 1 && groups.front() < 2 * packed.back())
    weight.refuse(Code::ambiguous_layout, "the config's groups of {} and of {} both fit its scales",
                  groups[0], groups[1]);
  return groups.front();
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype != DType::U8) return;
  const PartNames names = part_names(codes);
  const std::string stem =
      names.module || names.packed ? std::string(names.stem) : codes.name + "_weight";
  const std::string_view global_ending = names.packed ? "_global_scale" : "_scale_2";
  const StoredTensor* seen = weight.peek(stem, "_scale");
  if (!weight.peek(stem, global_ending) && !(seen && seen->dtype == DType::F8_E4M3)) return;

  begin_named(weight, names);
  const StoredTensor* global = weight.take(stem, global_ending);
  const StoredTensor& scales = weight.require(stem, "_scale");
  if (!global && names.module && !names.packed)
    global = take_table_scale(weight, *names.module, "weight_scale_2");
  if (!global) global = &weight.require(stem, global_ending);
  Shape shape = weight.unpacked_shape(2);
  check_codes(weight, scales);
  const Nvfp4Layout layout = names.packed
                                 ? packed_layout
                                 : choose_layout(weight, names.module.value_or(codes.name), scales);
  const u64 group = find_group(weight, scales, layout.scales);

  weight.set_rows(
      {Element::e2m1, layout.high_nibble_first ? Packing::high_first : Packing::stream, 4},
      std::move(shape));
  Parameter& grid = weight.set_scales(scales, {1, group});
  grid.dtype = DType::F8_E4M3;
  if (layout.scales == Order::swizzled) grid.layout = Layout::swizzled;
  weight.add_matrix_values(
      layout.global_scale_divides ? Role::scale_divisor : Role::scale_multiplier, *global);
  weight.recipe.format = fmt::format("nvfp4, {}", layout.producer);
  if (group != usual_group) weight.recipe.format += fmt::format(", group {}", group);
  if (layout.scales == Order::swizzled && !layout.high_nibble_first)
    weight.recipe.format += ", tiled scales";
  if (names.module) weight.amend(*names.module);
}

}  // namespace

Family family() {
  return {
      .name = "NVFP4",
      .summary = "in each producer's order of nibbles and scales",
      .parts = {"weight_scale_2", "weight_global_scale"},
      .part_suffixes = {"_weight_scale_2"},
      .recognize = recognize,
      .alphabet = float_codes,
  };
}

}  // namespace unquant::nvfp4
