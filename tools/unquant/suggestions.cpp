#include "suggestions.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/text.h"

namespace unquant::cli {
namespace {

/// How many letters must be added, dropped, changed or swapped with the next.
size_t slips_between(std::string_view a, std::string_view b) {
  std::vector slips(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& fewest = slips[i][j];
      fewest = i + j;
      if (i == 0 || j == 0) continue;
      fewest = std::min({slips[i - 1][j] + 1, slips[i][j - 1] + 1,
                         slips[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        fewest = std::min(fewest, slips[i - 2][j - 2] + 1);
    }
  }
  return slips.back().back();
}

std::string_view without_dashes(std::string_view word) {
  return word.substr(std::min(word.find_first_not_of('-'), word.size()));
}

}  // namespace

std::string suggestion(std::string_view word, std::span<const std::string> choices) {
  constexpr size_t longest_word = 64;
  const std::string typed = lowercase(without_dashes(word).substr(0, longest_word));
  size_t fewest = std::min<size_t>(typed.size() / 3, 2) + 1;
  const std::string* best = nullptr;
  for (const std::string& choice : choices) {
    const std::string_view meant = without_dashes(choice);
    const size_t slips = typed.size() >= 3 && meant != typed && meant.starts_with(typed)
                             ? 1
                             : slips_between(typed, meant);
    if (slips < fewest) {
      fewest = slips;
      best = &choice;
    }
  }
  return best ? fmt::format("; did you mean '{}'?", *best) : "";
}

}  // namespace unquant::cli
