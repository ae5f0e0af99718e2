#include "error_chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "base/text.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

constexpr std::array<std::string_view, 8> bar_glyphs{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

struct TensorKind {
  Distance whole;
  std::map<u64, Distance> layers;
};

using TensorKinds = std::map<std::string, TensorKind>;

TensorKinds sort_into_kinds(std::span<const DiffReport::Compared> tensors) {
  TensorKinds kinds;
  for (const DiffReport::Compared& tensor : tensors) {
    std::optional<u64> layer;
    std::vector<std::string> components;
    for (const std::string_view component : split(tensor.name, '.')) {
      const std::optional<u64> number = parse_count(component);
      components.emplace_back(number ? "*" : component);
      if (!layer) layer = number;
    }
    TensorKind& kind = kinds[join(components, ".")];
    kind.whole += tensor.distance;
    if (layer) kind.layers[*layer] += tensor.distance;
  }
  std::erase_if(kinds, [](const auto& kind) { return kind.second.whole.differing == 0; });
  return kinds;
}

/// An error that is infinite, as any is beside zeros, fills its bar and does not set the scale.
double largest_finite_error(const TensorKinds& kinds) {
  double largest = 0;
  for (const auto& [name, kind] : kinds) {
    for (const auto& [layer, distance] : kind.layers) {
      if (std::isfinite(distance.relative_rms()))
        largest = std::max(largest, distance.relative_rms());
    }
  }
  return largest;
}

/// The worst of the layers from `first` to `last`.
std::string_view bar_of(const TensorKind& kind, u64 first, u64 last, double full) {
  const auto begin = kind.layers.lower_bound(first);
  const auto end = kind.layers.upper_bound(last);
  if (begin == end) return " ";
  double worst = -1;
  for (auto layer = begin; layer != end; ++layer) {
    if (layer->second.differing > 0) worst = std::max(worst, layer->second.relative_rms());
  }
  if (worst < 0) return "·";
  if (worst >= full) return bar_glyphs.back();
  return bar_glyphs[static_cast<size_t>(worst / full * bar_glyphs.size())];
}

}  // namespace

std::string error_chart(std::span<const DiffReport::Compared> tensors, size_t width) {
  const TensorKinds kinds = sort_into_kinds(tensors);
  if (kinds.empty()) return {};
  std::set<u64> numbers;
  size_t text_width = 0;
  for (const auto& [name, kind] : kinds) {
    text_width = std::max(text_width, name.size() + std::string_view("  RELATIVE RMS  ").size());
    for (const auto& [layer, distance] : kind.layers) numbers.insert(layer);
  }
  const std::vector<u64> layers(numbers.begin(), numbers.end());
  constexpr size_t fewest_bars = 16;
  const size_t room = std::max(width, text_width + fewest_bars) - text_width;
  const size_t step = std::max<size_t>(ceil_div(layers.size(), room), 1);
  const double full = largest_finite_error(kinds);

  Table table("lrl");
  table.add({"KIND OF TENSOR", "RELATIVE RMS",
             layers.empty() ? "" : fmt::format("LAYERS {}..{}", layers.front(), layers.back())});
  for (const auto& [name, kind] : kinds) {
    std::string bars;
    for (size_t i = 0; i < layers.size(); i += step)
      bars += bar_of(kind, layers[i], layers[std::min(i + step, layers.size()) - 1], full);
    table.add({name, fmt::format("{:.3g}", kind.whole.relative_rms()), bars});
  }
  if (layers.empty()) return table.text() + "\n";
  return fmt::format("{}A bar is {}; a full one is {:.3g}, and a dot no difference.\n\n",
                     table.text(),
                     step == 1 ? "one layer" : fmt::format("the worst of {} layers", step), full);
}

}  // namespace unquant::cli
