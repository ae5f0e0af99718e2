// The refusals that keep a conversion from destroying something.
#pragma once

#include "output/decision.h"

namespace unquant {

/// Throws if DEST is SOURCE itself, or has a name that promises another format. Reads nothing.
void refuse_bad_destination(const Path& source, const Path& destination);

/// For an output in safetensors: throws if the name of DEST promises something else.
void refuse_other_container(const Path& destination);

/// Throws if DEST is a file among the source's shards that is no earlier output of them.
void refuse_member_of_source(const Path& destination, const Model& source);

/// Throws if an existing file is one of the inputs by any link, or is something no flag may
/// replace.
void refuse_irreplaceable(const Plan& plan, std::span<const ExistingFile> existing);

/// Says that DEST is in the way, and that --overwrite helps.
[[noreturn]] void refuse_existing(const Plan& plan, std::span<const ExistingFile> existing);

/// Gives up on a DEST that never stays as it was seen.
[[noreturn]] void fail_restless(const Plan& plan);

}  // namespace unquant
