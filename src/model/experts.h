// Quantizers split stacked experts into linear layers, under names that loaders may then pass over
// without a word. This gives them back the names, shapes and orientation of the architecture.
#pragma once

#include "formats/recognize.h"

namespace unquant {

inline constexpr std::array<std::string_view, 2> expert_assumptions{"gate-up=split",
                                                                    "gate-up=halves"};

/// Whether the set has experts under names that its architecture does not load.
bool has_split_experts(const Recognition& found, const Description& about);

/// Fuses all split experts into stacks. If it cannot, it changes nothing and returns the reasons.
std::vector<Finding> fuse_experts(Recognition& found, const Description& about,
                                  const FormatOptions& options);

}  // namespace unquant
