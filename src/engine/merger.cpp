#include "engine/merger.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/text.h"
#include "kernels/cpu/cpu_decoder.h"
#include "kernels/floats.h"

namespace unquant {
namespace {

/// The sum of a row's squares, each of which is exact in F64. Column c goes to the partial sum
/// c % 16, which the compiler can vectorise and which does not depend on how the row is cut up.
class RowSquares {
 public:
  void add(u64 column, std::span<const float> values) {
    size_t i = 0;
    for (; i < values.size() && (column + i) % ways != 0; ++i)
      add_to((column + i) % ways, values[i]);
    for (; i + ways <= values.size(); i += ways) {
      for (size_t way = 0; way < ways; ++way) add_to(way, values[i + way]);
    }
    for (size_t way = 0; i < values.size(); ++i) add_to(way++, values[i]);
  }
  double total() const { return std::accumulate(partial_.begin(), partial_.end(), 0.0); }

 private:
  void add_to(size_t way, double value) { partial_[way] += value * value; }

  static constexpr size_t ways = 16;
  std::array<double, ways> partial_{};
};

Anomalies round_floats(std::span<const float> values, const Output& output, u8* out) {
  const Slice slice{.coding = coding_of(DType::F32),
                    .codes = reinterpret_cast<const u8*>(values.data())};
  return decode_on_cpu(slice, {0, 0, 1, values.size()}, output, out);
}

}  // namespace

u64 Merger::start(const OutputTensor& tensor, Interval range) {
  if (tensor_ != &tensor) {
    tensor_ = &tensor;
    hold_factors();
  }
  // A tensor that was only replaced is one long row.
  const Update* update = tensor.updates.empty() ? nullptr : &tensor.updates.front();
  width_ = update ? update->product->columns : tensor.units();
  const u64 forced = update ? limits_.forced_rows : 0;
  block_ = {range.begin / width_, range.begin % width_, 1, width_};
  if (!update || block_.column != 0 || range.size() < width_ ||
      (forced == 0 && width_ > limits_.most_units)) {
    block_.columns = std::min(
        {width_ - block_.column, range.size(), update ? limits_.most_units : limits_.ideal_units});
  } else {
    // Each block reads all of the right factor, so a large one is worth more rows.
    const u64 ideal = round_down(
        std::max({limits_.ideal_units / width_, low_rank_rows, update->product->rank / 2}),
        low_rank_rows);
    const u64 height = update->product->rows;
    block_.rows = std::min({forced > 0 ? forced : std::min(ideal, limits_.most_units / width_),
                            range.size() / width_, height - block_.row % height});
  }
  sums_.reserve(block_.size() * sizeof(float) + code_padding);
  filled_ = 0;
  base_is_finite_ = true;
  return range.begin + block_.size();
}

/// Lets go of the last tensor's factors before it reads those of the next. But experts that are
/// stored one by one take turns with two stacks, so for them it keeps the stack before as well.
void Merger::hold_factors() {
  const std::vector<Update>& updates = tensor_->updates;
  const auto is_wanted = [&](const std::shared_ptr<Factors>& factors) {
    return std::ranges::any_of(
        updates, [&](const Update& update) { return update.product.get() == &factors->product; });
  };
  const auto is_stack = [](const Update& update) { return update.product->matrices > 1; };
  const bool is_one_expert = tensor_->shape.size() == 2 && std::ranges::any_of(updates, is_stack);
  const bool stays_in_stack = is_one_expert && std::ranges::any_of(factors_, is_wanted);
  if (!stays_in_stack) std::erase_if(spare_, std::not_fn(is_wanted));
  if (!is_one_expert) std::erase_if(factors_, std::not_fn(is_wanted));
  spare_.insert(spare_.end(), factors_.begin(), factors_.end());
  factors_.clear();

  for (const Update& update : updates) factors_.push_back(load_factors(*update.product));
  std::erase_if(spare_, is_wanted);
  long_rows_.assign(updates.size(), {UINT64_MAX, 0.0F});
}

Anomalies Merger::fill(DType dtype, const u8* values, u64 count) {
  const Anomalies seen = cast_floats(dtype, values, count, DType::F32, &sums()[filled_]);
  filled_ += count;
  base_is_finite_ = base_is_finite_ && !seen.any();
  return seen;
}

Decoded Merger::finish(const Output& output) {
  const std::span<float> values = sums();
  if (!base_is_finite_) base_.assign(values.begin(), values.end());
  for (size_t index = 0; index < factors_.size(); ++index) apply(index);

  const u64 bytes = values.size() * dtype_width(output.dtype);
  Decoded result{{out_.reserve(bytes), bytes}, {}};
  if (output.dtype == DType::F64) {
    result.anomalies = settle({DType::F32, output.saturate});
    std::ranges::copy(values, reinterpret_cast<double*>(out_.data()));
    return result;
  }
  result.anomalies = round_floats(values, output, out_.data());
  if (result.anomalies.nans + result.anomalies.infinities > 0) {
    result.anomalies = settle(output);
    result.anomalies.overflows += round_floats(values, output, out_.data()).overflows;
  }
  return result;
}

/// Of the sums that are not finite, those that the base stored so are carried over, and the others
/// have overflowed. Processors disagree on the NaNs that arithmetic makes.
Anomalies Merger::settle(const Output& output) {
  const float largest =
      with_output_type(output.dtype, []<class Out>(Out) { return float_of(Out::largest); });
  Anomalies seen;
  const std::span<float> values = sums();
  for (size_t i = 0; i < values.size(); ++i) {
    float& value = values[i];
    if (is_finite(value)) continue;
    if (!base_is_finite_ && !is_finite(base_[i])) {
      value = base_[i];
      continue;
    }
    seen.f32_overflows = ++seen.overflows;
    if (is_nan(value)) value = float_of(quiet_nan_bits);
    if (output.saturate) value = std::copysign(largest, value);
  }
  return seen;
}

void Merger::apply(size_t index) {
  static const LowRankKernel add_low_rank = low_rank_kernel(simd_name());
  const Update& update = tensor_->updates[index];
  const Product& product = *update.product;
  const Factors& factors = *factors_[index];
  const std::span<float> values = sums();
  if (!product.b) {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] += update.scale * factors.right[block_.column + i];
    return;
  }
  const u64 at = update.at_row.value_or(0);
  const u64 end =
      std::min(block_.row + block_.rows, update.at_row ? at + product.rows : UINT64_MAX);
  for (u64 row = std::max(block_.row, at); row < end;) {
    const u64 own = update.first_row + row - at;
    const u64 rows = std::min(end - row, product.rows - own % product.rows);
    add_low_rank(factors.of_matrix(own / product.rows, update.scale),
                 {own % product.rows, block_.column, rows, block_.columns},
                 &values[(row - block_.row) * block_.columns]);
    row += rows;
  }
  if (update.rescales) product.transposed ? rescale_columns(index) : rescale_rows(index);
}

void Merger::rescale_rows(size_t index) {
  for (u64 r = 0; r < block_.rows; ++r) {
    const u64 row = block_.row + r;
    const std::span<float> values = sums().subspan(r * block_.columns, block_.columns);
    auto& [known_row, known_ratio] = long_rows_[index];
    if (row != known_row) {
      RowSquares squares;
      if (values.size() == width_) {
        squares.add(0, values);
      } else {
        read_before_rescaling(index, {row * width_, (row + 1) * width_},
                              [&](u64 begin, auto piece) { squares.add(begin % width_, piece); });
      }
      known_ratio = ratio(index, row, squares.total());
      known_row = row;
    }
    const float factor = known_ratio;
    for (float& value : values) value *= factor;
  }
}

void Merger::rescale_columns(size_t index) {
  Factors& factors = *factors_[index];
  std::unique_lock lock(factors.ratios_mutex);
  if (factors.column_ratios.empty()) {
    std::vector<double> squares(width_);
    read_before_rescaling(index, {0, tensor_->units()}, [&](u64 begin, auto piece) {
      u64 column = begin % width_;
      for (const double value : piece) {
        squares[column] += value * value;
        if (++column == width_) column = 0;
      }
    });
    std::vector<float> ratios(width_);
    for (u64 column = 0; column < width_; ++column)
      ratios[column] = ratio(index, column, squares[column]);
    factors.column_ratios = std::move(ratios);
  }
  lock.unlock();
  const float* ratios = &factors.column_ratios[block_.column];
  for (u64 r = 0; r < block_.rows; ++r) {
    float* row = &sums()[r * block_.columns];
    for (u64 c = 0; c < block_.columns; ++c) row[c] *= ratios[c];
  }
}

void Merger::read_before_rescaling(size_t index, Interval range, const Visitor& visit) const {
  OutputTensor so_far = *tensor_;
  so_far.updates.erase(so_far.updates.begin() + static_cast<ptrdiff_t>(index) + 1,
                       so_far.updates.end());
  so_far.updates.back().rescales = false;
  read_aside_(so_far, range, visit);
}

float Merger::ratio(size_t index, u64 feature, double squares) const {
  const Factors& factors = *factors_[index];
  const auto norm = static_cast<float>(std::sqrt(squares));
  if (norm == 0 || !is_finite(norm)) {
    const StoredTensor& magnitude = *factors.product.magnitude;
    fail(Code::bad_adapter, magnitude.location(),
         "{} cannot rescale output feature {} of {}, whose norm is {}; was the adapter trained on "
         "this base?",
         quote(magnitude.name), feature, quote(tensor_->name), norm == 0 ? "zero" : "not finite");
  }
  return factors.magnitudes[feature] / norm;
}

}  // namespace unquant
