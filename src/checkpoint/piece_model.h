// Reading the tokens of SentencePiece's `tokenizer.model`.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace unquant {

/// A SentencePiece model, as far as its file goes.
struct PieceModel {
  std::vector<std::string_view> pieces;  ///< By id.
  bool is_whole = false;
};

/// Nothing for a file of another kind.
std::optional<PieceModel> parse_piece_model(std::string_view bytes);

}  // namespace unquant
