// Damage to the files beside a model's weights that can be seen without running a tokenizer.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace unquant {

/// Whether a file that starts so is what a server sent in place of it.
bool is_error_page(std::string_view start);

/// Whether a SentencePiece model ends before it is whole. False for a file of another kind.
bool is_cut_piece_model(std::string_view bytes);

/// Says which of a Jinja template's tags or blocks is not closed as it should be, if any.
std::optional<std::string> find_template_fault(std::string_view text);

}  // namespace unquant
