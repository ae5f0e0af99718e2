// Finding a download that was cut off after its space was reserved, so that it ends in zeros.
//
// Real weights may end in zeros too, but those fill whole rows: padding, or a layer that was never
// trained. A download stops anywhere.
#pragma once

#include <span>

#include "checkpoint/shard.h"

namespace unquant {

/// Reports each shard whose last zeros begin inside a row. It reads a page of a healthy one.
void check_for_cut_downloads(std::span<const Shard> shards, Findings& findings);

}  // namespace unquant
