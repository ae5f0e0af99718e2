// The names under which quantizers save experts one by one.
//
//   B.experts.e.gate_proj, up_proj, down_proj   also B.experts.experts.e; wgate or linear_gate
//   B.experts.gate_proj.e and so on             also gate_up_projs.e and down_projs.e
//   B.input_linear.e, B.output_linear.e         gate and up as one matrix; down
#pragma once

#include <optional>
#include <string_view>

#include "core/integers.h"

namespace unquant {

enum class Projection : u8 { gate, up, down, gate_and_up };

struct ExpertName {
  std::string_view block;
  u64 expert;
  std::optional<Projection> projection;  ///< Nothing for any other tensor of the expert.
  bool bias = false;
};

std::optional<ExpertName> parse_expert_name(std::string_view name);

}  // namespace unquant
