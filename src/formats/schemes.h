// Deciding whether `quantize` can write a layout that recognition has read, and how.
#pragma once

#include "formats/description.h"
#include "tensor/encoding.h"

namespace unquant {

/// The scheme of a quantized recipe of the set `about`. Throws `Error`, about the weight `name`,
/// unless every part of the recipe is one that the encoder knows how to write.
Scheme scheme_of(const std::string& name, const Recipe& recipe, const Description& about);

/// For `Family::alphabet`, where the codes are FP8 or E2M1.
inline encode::Alphabet float_codes(const Description& /*about*/, const Recipe& recipe) {
  return encode::float_alphabet(recipe.coding.element);
}

/// Throws `Error` unless a dense recipe gives its stored elements as they are, perhaps transposed.
void refuse_if_altered(const std::string& name, const Recipe& recipe);

}  // namespace unquant
