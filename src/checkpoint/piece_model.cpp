#include "checkpoint/piece_model.h"

#include "base/integers.h"

namespace unquant {
namespace {

/// Takes one of protobuf's numbers, which have seven bits in each byte, off the front.
std::optional<u64> take_varint(std::string_view& bytes) {
  u64 number = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<u8>(bytes.front());
    bytes.remove_prefix(1);
    number |= u64{byte & 0x7FU} << shift;
    if (byte < 0x80) return number;
  }
  return std::nullopt;
}

}  // namespace

/// The model is a list of fields, each a tag, a length and that many bytes. The pieces have the tag
/// 10 and come first, and the trainer's settings follow them. A piece's first field is its text.
std::optional<PieceModel> parse_piece_model(std::string_view bytes) {
  constexpr u64 tag_of_piece = 10;
  if (bytes.size() < 3 || bytes[0] != tag_of_piece || bytes[2] != tag_of_piece) return std::nullopt;
  PieceModel model;
  bool has_settings = false;
  while (!bytes.empty()) {
    const auto tag = take_varint(bytes);
    const auto length = take_varint(bytes);
    if (tag && length && *tag % 8 != 2) return std::nullopt;
    if (!tag || !length || *length > bytes.size()) return model;
    std::string_view field = bytes.substr(0, *length);
    bytes.remove_prefix(*length);
    has_settings = has_settings || tag != tag_of_piece;
    if (tag != tag_of_piece) continue;
    const u64 text_bytes = take_varint(field) == tag_of_piece ? take_varint(field).value_or(0) : 0;
    model.pieces.push_back(field.substr(0, text_bytes));
  }
  model.is_whole = has_settings;
  return model;
}

}  // namespace unquant
