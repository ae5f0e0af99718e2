// How each mixture-of-experts architecture is published, where a quantizer saves it otherwise.
//
// An expert has three matrices: gate G and up U, [I, H], and down D, [H, I]. [G;U] is G's rows and
// then U's. B is the block that holds E experts.
#pragma once

#include <optional>
#include <string_view>

#include "base/integers.h"
#include "formats/description.h"

namespace unquant {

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
};

std::optional<ExpertName> parse_expert_name(std::string_view name);

struct ExpertLayout {
  enum class Form : u8 {
    one_by_one,    ///< B.experts.e.NAME for G, U and D.
    three_stacks,  ///< B.NAME for G, U and D, each [E, rows, columns].
    two_stacks,    ///< B.NAME for [G;U] and D.
    unknown,       ///< Not as quantizers save them, and in no form that can be written.
  };
  struct Replacement {
    std::string_view from;
    std::string_view to;
  };

  Names model_types;  ///< Each also with `_text`.
  Form form;
  Names names{};
  bool transposed = false;  ///< Each expert of a stack is [in, out].
  bool biases = false;      ///< They are stacked too, as NAME_bias.

  bool alternating = false;  ///< The rows of G and U take turns.

  /// The loader takes both orientations, and tells them apart by shape.
  bool oriented_by_shape = false;

  Replacement block{};   ///< Of the end of B, in every name under it.
  Replacement member{};  ///< Of the start of what follows B.

  bool only_alone = false;  ///< The row is not for a model that wraps this type.
  Names only_blocks{};      ///< If there are any, the row is only for a B that ends in one.

  /// Nothing unless `name` is an expert's tensor in a block that this row is for.
  std::optional<ExpertName> parse(std::string_view name) const;

  /// Whether it is such a tensor, and under a name that the architecture does not load.
  bool is_split(std::string_view name) const;
};

/// Null for the many architectures that load experts under the names that quantizers give them.
const ExpertLayout* find_expert_layout(const Description& about);

}  // namespace unquant
