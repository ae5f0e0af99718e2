#include "validate/release_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/interrupt.h"
#include "formats/descriptors.h"
#include "recipe/grids.h"

namespace unquant {
namespace {

/// Of two tensors of one shape. One of another type may be the other, rounded.
bool have_same_values(const StoredTensor& a, const StoredTensor& b) {
  const bool same_type = a.dtype == b.dtype;
  const auto is_near = [&](float x, float y) {
    return !(std::abs(x - y) > (same_type ? 0 : std::abs(y) * 0x1p-7F + 0x1p-24F));
  };
  u64 done = 0;
  std::vector<float> ours;
  std::vector<float> theirs;
  return all_pieces(a, [&](std::span<const u8> piece) {
    check_interrupt();
    const u64 count = piece.size() / dtype_width(a.dtype);
    const u64 width = dtype_width(b.dtype);
    const std::string other = b.file->read_text(b.offset + done * width, count * width);
    done += count;
    if (same_type && std::memcmp(piece.data(), other.data(), other.size()) == 0) return true;
    ours.resize(count);
    theirs.resize(count);
    widen(a.dtype, piece.data(), ours);
    widen(b.dtype, reinterpret_cast<const u8*>(other.data()), theirs);
    return std::ranges::equal(ours, theirs, is_near);
  });
}

void check_tied_values(const ModelSet& set, Findings& findings) {
  const Dimensions dimensions(set.weights->config.model);
  if (!set.embeddings.are_tied(dimensions) || dimensions.flag("is_encoder_decoder")) return;
  const OutputTensor& head = set.embeddings.heads.front();
  const OutputTensor& input = set.embeddings.inputs.front();
  const auto is_dense = [](const OutputTensor& tensor) {
    return !tensor.quantized() && is_dense_float(tensor.stored_dtype());
  };
  if (head.shape != input.shape || !is_dense(head) || !is_dense(input) ||
      have_same_values(head.first_codes(), input.first_codes()))
    return;
  findings.add(Code::tied_head, head.location(),
               "tie_word_embeddings is true, but {} differs from {}, and some loaders drop it; set "
               "that key to false",
               quote(head.name), quote(input.name));
}

}  // namespace

void check_release_weights(const ModelSet& set, Findings& findings) {
  check_tied_values(set, findings);
  if (set.quantized || !set.refused.empty() || !set.had_split_experts) return;
  findings.add(
      Code::foreign_names, set.description->location(),
      "the experts are stored under names that a {} model does not load, so it gets random "
      "ones; 'unquant convert' writes the right names",
      quote(set.description->model_type));
}

}  // namespace unquant
