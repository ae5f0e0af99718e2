// Tensors that are not one run of bytes in one file: views with strides, and the pieces that the
// ranks of a training run have saved.
//
// An assembly presents such a tensor as a file of its own, in row-major order. So all that reads
// stored tensors works on these too, and nothing is copied before it is needed.
#pragma once

#include "container/container.h"

namespace unquant {

/// A box of a tensor's elements, and where a file has them.
struct Piece {
  const Input* file = nullptr;
  u64 offset = 0;  ///< Of its first element, in bytes.
  Shape origin;    ///< The index of that element in the whole tensor.
  Shape shape;
  Shape strides;  ///< In elements.
};

Shape row_major_strides(const Shape& shape);

class Assembly final : public Input {
 public:
  Assembly(Shape shape, u64 width, std::vector<Piece> pieces);

  std::span<const Piece> pieces() const { return pieces_; }

  void read(const Stripes& stripes, u8* out) const override;
  Medium medium() const override { return pieces_.front().file->medium(); }
  void release(u64 offset, u64 length) const override;
  void check_unchanged() const override {}  // Each of its files is a shard too, and checked so.

 private:
  void read_bytes(u64 offset, u64 length, u8* out) const;
  void for_each_part(u64 first, u64 count, const auto& visit) const;

  Shape shape_;
  Shape strides_;
  u64 width_;
  std::vector<Piece> pieces_;  // By the first index of their origin.
  u64 tallest_ = 0;
};

/// Adds a tensor of `shape` to `header`. Its pieces are boxes of that shape, or all ranges of its
/// flattened values. Throws `Error` about `location` unless they cover it exactly once.
void add_assembled(Header& header, const Location& location, DType dtype, const Shape& shape,
                   std::vector<Piece> pieces);

/// Calls `visit(file, bytes)` for each part of a real file that a stored tensor is read from.
void for_each_file(const StoredTensor& tensor, const auto& visit) {
  if (!tensor.assembly) return visit(*tensor.file, tensor.bytes);
  for (const Piece& piece : tensor.assembly->pieces())
    visit(*piece.file, element_count(piece.shape) * dtype_width(tensor.dtype));
}

}  // namespace unquant
