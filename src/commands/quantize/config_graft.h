// Putting REF's quantization back into DENSE's config.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace unquant::encode {

/// `dense` less its own quantization keys, with those of `reference`, and with its `dtype` and
/// `torch_dtype`, each at the level where `reference` has it. Every other byte stays; but a result
/// that equals `reference` as JSON is that text. `removed_keys` are as for `edit_config`. Both
/// texts must have passed `Json::parse`.
std::string graft_config(std::string_view dense, std::string_view reference,
                         std::span<const std::string_view> removed_keys);

}  // namespace unquant::encode
