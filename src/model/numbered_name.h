// Names with a number in them, as those of layers and experts are.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>

#include "base/integers.h"

namespace unquant {

/// BEFORE.NUMBER.AFTER
struct NumberedName {
  std::string_view before;
  u64 number;
  std::string_view after;
};

/// Splits at the first number that starts at `from` or later, unless that is the first component.
inline std::optional<NumberedName> split_at_number(std::string_view name, size_t from = 0) {
  const char* const end = name.data() + name.size();
  for (size_t at = std::max<size_t>(from, 1); at < name.size(); ++at) {
    if (name[at] < '0' || name[at] > '9' || name[at - 1] != '.') continue;
    u32 number = 0;
    const auto [stop, error] = std::from_chars(&name[at], end, number);
    if (error == std::errc() && stop != end && *stop == '.')
      return NumberedName{name.substr(0, at - 1), number, {stop + 1, end}};
  }
  return std::nullopt;
}

/// Splits at the next number after that of `previous`, which is a split of `name`.
inline std::optional<NumberedName> split_at_next_number(std::string_view name,
                                                        const NumberedName& previous) {
  return split_at_number(name, name.size() - previous.after.size());
}

/// Whether `name` is `last`, or ends in a dot and `last`.
inline bool ends_with_components(std::string_view name, std::string_view last) {
  return name.ends_with(last) &&
         (name.size() == last.size() || name[name.size() - last.size() - 1] == '.');
}

}  // namespace unquant
