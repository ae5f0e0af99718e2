#include "model/slice_loader.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "decode/floats.h"

namespace unquant {
namespace {

struct Range {
  u64 begin = UINT64_MAX;
  u64 end = 0;

  void include(u64 first, u64 count) {
    begin = std::min(begin, first);
    end = std::max(end, first + count);
  }
  u64 size() const { return end - begin; }
};

Range blocks_of(u64 first, u64 count, u64 block) {
  return {first / block, (first + count - 1) / block + 1};
}

class SliceLoader {
 public:
  SliceLoader(const DenseTensor& tensor, const Piece& piece)
      : tensor_(tensor), recipe_(tensor.recipe), matrix_(piece.matrix), rect_(piece.rect) {
    // Start where the packing does, and end on a whole word where there is one.
    const u64 period = packing_period(recipe_.coding);
    const u64 end = std::min(round_up(rect_.column + rect_.columns, period), recipe_.columns);
    rect_.column = round_down(rect_.column, period);
    rect_.columns = end - rect_.column;
  }

  LoadedSlice load(Decoder& decoder) {
    slice_.coding = recipe_.coding;
    slice_.transposed = recipe_.transposed;
    slice_.pitch = packed_bytes(recipe_.coding, rect_.columns);
    map_rows();
    map_columns();

    const u64 grids =
        recipe_.load_grids ? 1 + (recipe_.has_zeros ? 1 : 0) + (recipe_.has_biases ? 1 : 0) : 0;
    const u64 floats = grids * grid_rows_.size() * grid_columns_.size() + 16 +
                       (recipe_.load_column_factors ? rect_.columns : 0) +
                       (recipe_.load_row_divisors ? rect_.rows : 0);
    arena_ = &decoder.next_arena(code_rows_.size() * slice_.pitch + code_padding +
                                 floats * sizeof(float) + places_.size() * sizeof(RowAddress) +
                                 groups_.size() * sizeof(u32) + Arena::slack);
    slice_.row_addresses = copy_in(places_);
    slice_.column_groups = copy_in(groups_);
    if (recipe_.load_grids) load_grids();
    load_factors();
    load_codes();
    return {slice_, rect_.row, rect_.column, zero_scales_};
  }

 private:
  void map_rows() {
    if (!recipe_.load_addresses) {
      code_rows_ = {rect_.row, rect_.row + rect_.rows};
      grid_rows_ = blocks_of(rect_.row, rect_.rows, recipe_.block_rows);
      return;
    }
    places_.resize(rect_.rows);
    recipe_.load_addresses(rect_.row, places_);
    for (const RowAddress& place : places_) {
      code_rows_.include(place.word_row, place.shift + place.bits > 32 ? 2 : 1);
      grid_rows_.include(place.group, 1);
    }
    for (RowAddress& place : places_) {
      place.word_row -= static_cast<u32>(code_rows_.begin);
      place.group -= static_cast<u32>(grid_rows_.begin);
    }
    slice_.word_rows = code_rows_.size();
    slice_.groups = grid_rows_.size();
  }

  void map_columns() {
    if (!recipe_.load_column_groups) {
      grid_columns_ = blocks_of(rect_.column, rect_.columns, recipe_.block_columns);
      return;
    }
    groups_.resize(rect_.columns);
    recipe_.load_column_groups(rect_.column, groups_);
    for (const u32 group : groups_) grid_columns_.include(group, 1);
    for (u32& group : groups_) group -= static_cast<u32>(grid_columns_.begin);
  }

  template <class T>
  const T* copy_in(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    const std::span<T> copy = arena_->allocate<T>(values.size());
    std::ranges::copy(values, copy.begin());
    return copy.data();
  }

  void load_grids() {
    Grids grids{matrix_,
                {grid_rows_.begin, grid_columns_.begin, grid_rows_.size(), grid_columns_.size()},
                {},
                {},
                {}};
    grids.scales = arena_->allocate<float>(grids.cells.size());
    if (recipe_.has_zeros) grids.zeros = arena_->allocate<float>(grids.cells.size());
    if (recipe_.has_biases) grids.biases = arena_->allocate<float>(grids.cells.size());
    recipe_.load_grids(grids);
    check_finite(grids.scales, "scale");
    check_finite(grids.zeros, "zero point");
    check_finite(grids.biases, "bias");
    if (recipe_.positive_scales) check_positive(grids.scales);

    slice_.scales = grids.scales.data();
    slice_.zeros = grids.zeros.data();
    slice_.biases = grids.biases.data();
    slice_.grid_pitch = grids.cells.columns;
    if (grids.cells.rows > 1) {
      slice_.block_rows = recipe_.block_rows;
      slice_.row_phase = rect_.row % recipe_.block_rows;
    }
    if (grids.cells.columns > 1) {
      slice_.block_columns = recipe_.block_columns;
      slice_.column_phase = rect_.column % recipe_.block_columns;
    }
  }

  void load_factors() {
    const auto load = [&](u64 count, std::string_view what, const auto& fill) {
      const std::span<float> values = arena_->allocate<float>(count);
      fill(values);
      check_finite(values, what);
      return values;
    };
    if (recipe_.load_table) slice_.table = load(16, "table entry", recipe_.load_table).data();
    if (recipe_.load_column_factors) {
      slice_.column_factors = load(rect_.columns, "input scale", [&](auto out) {
                                recipe_.load_column_factors(rect_.column, out);
                              }).data();
    }
    if (recipe_.load_row_divisors) {
      const auto divisors = load(rect_.rows, "activation scale",
                                 [&](auto out) { recipe_.load_row_divisors(rect_.row, out); });
      if (std::ranges::count(divisors, 0.0F) > 0) refuse("activation scale", 0, "it is a divisor");
      slice_.row_divisors = divisors.data();
    }
  }

  void load_codes() {
    const u64 bytes = code_rows_.size() * slice_.pitch;
    u8* codes = arena_->allocate<u8>(bytes + code_padding).data();
    std::memset(codes + bytes, 0, code_padding);
    slice_.codes = codes;
    if (recipe_.word_bytes != 4) return load_other_words(codes);
    const StoredTensor& stored = recipe_.codes();
    const u64 first_row = matrix_ * recipe_.rows + code_rows_.begin;
    stored.file->read(
        {stored.offset + first_row * recipe_.pitch + packed_bytes(recipe_.coding, rect_.column),
         slice_.pitch, recipe_.pitch, code_rows_.size()},
        codes);
  }

  /// Each column's stream is the same whatever the word size, so its bytes only need regrouping.
  void load_other_words(u8* codes) const {
    const StoredTensor& stored = recipe_.codes();
    const u64 word = recipe_.word_bytes;
    const u64 first = 4 * code_rows_.begin / word;
    const u64 last = std::min(ceil_div(4 * code_rows_.end, word), stored.shape[0]);
    const u64 width = rect_.columns * word;
    std::vector<u8> words((last - first) * width);
    stored.file->read({stored.offset + first * recipe_.pitch + rect_.column * word, width,
                       recipe_.pitch, last - first},
                      words.data());
    for (u64 byte = 4 * code_rows_.begin; byte < 4 * code_rows_.end; ++byte) {
      u8* to = codes + (byte / 4 - code_rows_.begin) * slice_.pitch + byte % 4;
      const u64 from = (byte / word - first) * width + byte % word;
      for (u64 c = 0; c < rect_.columns; ++c)
        to[4 * c] = byte / word < last ? words[from + c * word] : 0;
    }
  }

  // These two count without branching, so that the compiler can vectorise them.
  void check_finite(std::span<const float> values, std::string_view what) const {
    u32 bad = 0;
    for (const float value : values) bad |= magnitude_of(value) + (sign_bit - infinity_bits);
    if (bad & sign_bit)
      refuse(what, *std::ranges::find_if_not(values, is_finite), "it must be finite");
  }

  void check_positive(std::span<const float> scales) {
    u32 suspect = 0;
    for (const float scale : scales) suspect |= bits_of(scale) | (bits_of(scale) - 1);
    if (!(suspect & sign_bit)) return;
    for (const float scale : scales) {
      if (scale < 0) refuse("scale", scale, "FP8 scales must be positive");
      if (scale == 0) ++zero_scales_;
    }
  }

  [[noreturn]] void refuse(std::string_view what, float value, std::string_view rule) const {
    std::vector<std::string> parts;
    for (const StoredTensor* part : std::span(recipe_.parts).subspan(1))
      parts.push_back(quote(part->name));
    fail(Code::bad_scale, tensor_.location(),
         "{} has a bad {}, {}: {}; it comes from {}, which may be damaged", quote(tensor_.name),
         what, is_nan(value) ? "NaN" : fmt::format("{}", value), rule, join(parts));
  }

  const DenseTensor& tensor_;
  const Recipe& recipe_;
  u64 matrix_;
  Rect rect_;
  Range code_rows_;
  Range grid_rows_;
  Range grid_columns_;
  std::vector<RowAddress> places_;
  std::vector<u32> groups_;
  Arena* arena_ = nullptr;
  Slice slice_;
  u64 zero_scales_ = 0;
};

}  // namespace

LoadedSlice load_slice(const DenseTensor& tensor, const Piece& piece, Decoder& decoder) {
  return SliceLoader(tensor, piece).load(decoder);
}

}  // namespace unquant
