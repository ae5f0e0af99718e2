// What `quantize` finds out before it writes anything: whether the result would be worth having.
#pragma once

#include "commands/quantize/contents.h"
#include "engine/budget.h"

namespace unquant::encode {

/// Reports a fine-tuning that rounding would undo, and activation scales that cannot fit the new
/// weights. It goes by a fixed sample, so every run and every `--part` job comes to the same
/// verdict.
///
/// Returns whether DENSE differs from REF mostly by REF's own rounding, as its original does.
bool judge_update(const Contents& contents, ScaleMode mode, const Resources& resources,
                  Findings& findings);

/// The same for a scheme, which has no reference. The values of a quantized source may lie on or
/// near the scheme's own, whatever the two formats are, and then a small update is rounded away.
void judge_adapters(const Contents& contents, const Resources& resources, Findings& findings);

/// Decodes the weights that are copied from REF, which nothing else would look into.
void check_copied_weights(const Contents& contents, const Resources& resources, Findings& findings);

}  // namespace unquant::encode
