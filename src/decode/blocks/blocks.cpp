#include "decode/blocks/blocks.h"

#include <stdexcept>

namespace unquant {

Anomalies decode_blocks(const Slice&, const Rect&, const Output&, void*) {
  throw std::logic_error("no family makes blocks");
}

std::optional<float> find_bad_block_scale(const Slice&, const Rect&) {
  throw std::logic_error("no family makes blocks");
}

}  // namespace unquant
