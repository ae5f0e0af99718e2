// The parts of a tensor's name: the numbers of layers and experts, and an expert's projections.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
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

inline std::optional<NumberedName> split_at_last_number(std::string_view name) {
  std::optional<NumberedName> last;
  for (auto next = split_at_number(name); next; next = split_at_next_number(name, *next))
    last = next;
  return last;
}

/// The last number in `name`, which is an expert's if it has one; 0 if there is none.
inline u64 last_number(std::string_view name) {
  return split_at_last_number(name).value_or(NumberedName{}).number;
}

/// `name` up to its last dot: "a.b" for "a.b.weight".
inline std::string_view without_leaf(std::string_view name) {
  return name.substr(0, name.rfind('.'));
}

/// `name` without the components that one class of a model has and another lacks, such as `model`.
std::string bare_name(std::string_view name);

/// Whether `name` is `last`, or ends in a dot and `last`.
inline bool ends_with_components(std::string_view name, std::string_view last) {
  return name.ends_with(last) &&
         (name.size() == last.size() || name[name.size() - last.size() - 1] == '.');
}

// The names under which quantizers save experts one by one.
//
//   B.experts.e.gate_proj, up_proj, down_proj   also B.experts.experts.e; wgate or linear_gate
//   B.experts.gate_proj.e and so on             also gate_up_projs.e and down_projs.e
//   B.input_linear.e, B.output_linear.e         gate and up as one matrix; down

enum class Projection : u8 { gate, up, down, gate_and_up };

struct ExpertName {
  std::string_view block;
  u64 expert;
  std::optional<Projection> projection;  ///< Nothing for any other tensor of the expert.
  bool bias = false;

  /// The stack that transformers keeps this projection in: B.experts.gate_up_proj or down_proj.
  std::string stack() const {
    return std::string(block) +
           (projection == Projection::down ? ".experts.down_proj" : ".experts.gate_up_proj");
  }
};

std::optional<ExpertName> parse_expert_name(std::string_view name);

/// `name` with Mixtral's w1, w2 and w3 spelt gate_proj, down_proj and up_proj.
std::string with_usual_projection(std::string_view name);

}  // namespace unquant
