#pragma once

#include "io/input.h"

namespace unquant {

/// Maps the stripes, copies them to `out` and unmaps them. Returns false, where a plain copy would
/// die of SIGBUS, if the file has shrunk or cannot be paged in.
bool copy_through_mapping(const Descriptor& file, const Path& path, const Stripes& stripes,
                          u8* out);

}  // namespace unquant
