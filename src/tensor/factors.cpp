#include "tensor/factors.h"

#include "base/threads.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant {
namespace {

/// Calls `visit(row, column, value)` on a tensor, whose axes after the first count as one.
void for_each_value(const StoredTensor& tensor, u64 columns, const auto& visit) {
  const u64 width = dtype_width(tensor.dtype);
  const u64 total = tensor.elements();
  const u64 most = std::min(total, is_far(tensor.file->medium()) ? MiB : 16 * KiB);
  std::vector<u8> stored(most * width + code_padding);
  std::vector<float> values(most);
  for (u64 done = 0, row = 0, column = 0; done < total; done += values.size()) {
    check_interrupt();
    values.resize(std::min(most, total - done));
    tensor.file->read(tensor.offset + done * width, {stored.data(), values.size() * width});
    cast_floats(tensor.dtype, stored.data(), values.size(), DType::F32, values.data());
    for (const float value : values) {
      visit(row, column, value);
      if (++column < columns) continue;
      column = 0;
      ++row;
    }
  }
}

u64 panels_size(const Product& product) {
  return product.rank * round_up(product.columns, panel_columns);
}

}  // namespace

Factors::Factors(const Product& source)
    : product(source),
      left(source.matrices * source.rows * source.rank),
      right(source.matrices * panels_size(source)) {
  const u64 rank = product.rank;
  const u64 matrices = product.matrices;
  const u64 panels = panels_size(product);
  const bool transposed = product.transposed;
  const auto place = [&](bool is_left, u64 matrix, u64 line, u64 step) -> float& {
    return is_left ? left[(matrix * product.rows + line) * rank + step]
                   : right[matrix * panels + panel_index(rank, step, line)];
  };
  const u64 inputs = transposed ? product.rows : product.columns;
  for_each_value(*product.a, inputs, [&](u64 row, u64 column, float value) {
    place(transposed, row / rank, column, row % rank) = value;
  });
  if (product.b) {
    for_each_value(*product.b, rank * matrices, [&](u64 row, u64 column, float value) {
      const u64 matrix = product.grouped ? column / rank : column % matrices;
      place(!transposed, matrix, product.first_column + row,
            product.grouped ? column % rank : column / matrices) = value;
    });
  }
  if (product.magnitude)
    for_each_value(*product.magnitude, 1, [&](u64, u64, float m) { magnitudes.push_back(m); });
}

LowRank Factors::of_matrix(u64 matrix, float scale) const {
  return {left.data() + matrix * product.rows * product.rank,
          right.data() + matrix * panels_size(product), product.rank, scale};
}

std::shared_ptr<Factors> load_factors(const Product& product) {
  const std::lock_guard lock(product.cache->mutex);
  std::shared_ptr<Factors> factors = product.cache->factors.lock();
  if (!factors) product.cache->factors = factors = std::make_shared<Factors>(product);
  return factors;
}

}  // namespace unquant
