#include "recipe/slice_loader.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "decode/floats.h"
#include "recipe/group_tables.h"

namespace unquant {
namespace {

constexpr u64 codebook_size = 16;

class SliceLoader {
 public:
  SliceLoader(const std::string& name, const Recipe& recipe, const Region& region,
              RangeReader& reader)
      : name_(name),
        recipe_(recipe),
        grids_(recipe, region.matrix, reader),
        matrix_(region.matrix),
        rect_(aligned_to_packing(recipe, region.rect)),
        code_rows_(code_rows_of(recipe, rect_)),
        cells_(cells_of(recipe, rect_)) {}

  LoadedSlice load(Decoder& decoder) {
    slice_.coding = recipe_.coding;
    slice_.transposed = recipe_.transposed;
    slice_.pitch = packed_bytes(recipe_.coding, rect_.columns);
    if (recipe_.coding.packing == Packing::down_columns) map_rows();
    if (const Parameter* table = recipe_.find(Role::column_groups)) map_columns(*table);

    arena_ = &decoder.next_arena(arena_bytes());
    slice_.row_addresses = copy_in(addresses_);
    slice_.column_groups = copy_in(column_groups_);
    if (recipe_.has(Role::scale)) load_grids();
    load_factors();
    load_codes();
    return {slice_, rect_.row, rect_.column, zero_scales_};
  }

 private:
  u64 arena_bytes() const {
    const u64 grids = 1 + (recipe_.has_zero_points() ? 1 : 0) + (recipe_.has(Role::bias) ? 1 : 0);
    const u64 floats = grids * cells_.size() + codebook_size +
                       (recipe_.has_column_factors() ? rect_.columns : 0) +
                       (recipe_.has(Role::row_divisor) ? rect_.rows : 0);
    return code_rows_.size() * slice_.pitch + code_padding + floats * sizeof(float) +
           addresses_.size() * sizeof(RowAddress) + column_groups_.size() * sizeof(u32) +
           Arena::slack;
  }

  /// Narrows the words and the grid rows to those in use, and counts the addresses from there.
  void map_rows() {
    packed_groups_ = read_packed_groups(grids_, recipe_);
    addresses_ =
        read_row_addresses(grids_, recipe_, packed_groups_, {rect_.row, rect_.row + rect_.rows});
    code_rows_ = {UINT64_MAX, 0};
    Interval groups{UINT64_MAX, 0};
    for (const RowAddress& address : addresses_) {
      const u64 words = address.shift + address.bits > 32 ? 2 : 1;
      code_rows_ = {std::min<u64>(code_rows_.begin, address.word_row),
                    std::max(code_rows_.end, address.word_row + words)};
      groups = {std::min<u64>(groups.begin, address.group),
                std::max<u64>(groups.end, address.group + 1)};
    }
    for (RowAddress& address : addresses_) {
      address.word_row -= static_cast<u32>(code_rows_.begin);
      address.group -= static_cast<u32>(groups.begin);
    }
    cells_.row = groups.begin;
    slice_.groups = cells_.rows = groups.size();
    slice_.word_rows = code_rows_.size();
  }

  void map_columns(const Parameter& table) {
    column_groups_ = read_groups(grids_, table, recipe_.find(Role::scale)->columns,
                                 {rect_.column, rect_.column + rect_.columns});
    const auto [first, last] = std::ranges::minmax(column_groups_);
    for (u32& group : column_groups_) group -= first;
    cells_.column = first;
    cells_.columns = u64{last} - first + 1;
  }

  template <class T>
  const T* copy_in(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    const std::span<T> copy = arena_->allocate<T>(values.size());
    std::ranges::copy(values, copy.begin());
    return copy.data();
  }

  /// Makes an array of floats in the arena, has it filled, and checks it.
  std::span<float> load_floats(u64 count, std::string_view what, const auto& fill) {
    const std::span<float> values = arena_->allocate<float>(count);
    fill(values);
    check_finite(values, what);
    return values;
  }

  void load_grids() {
    const auto scales =
        load_floats(cells_.size(), "scale", [&](auto out) { grids_.read_scales(cells_, out); });
    if (recipe_.scale_rule == ScaleRule::positive) check_positive(scales);
    if (recipe_.scale_rule == ScaleRule::power_of_two) check_powers_of_two(scales);
    slice_.scales = scales.data();
    slice_.zeros =
        packed_groups_.empty() ? load_grid(Role::zero_point, "zero point") : mid_range_zeros();
    slice_.biases = load_grid(Role::bias, "bias");

    slice_.grid_pitch = cells_.columns;
    if (cells_.rows > 1) {
      slice_.block_rows = recipe_.block_rows;
      slice_.row_phase = (rect_.row + recipe_.row_phase) % recipe_.block_rows;
    }
    if (cells_.columns > 1) {
      slice_.block_columns = recipe_.block_columns;
      slice_.column_phase = rect_.column % recipe_.block_columns;
    }
  }

  const float* load_grid(Role role, std::string_view what) {
    const Parameter* grid = recipe_.find(role);
    if (!grid) return nullptr;
    return load_floats(cells_.size(), what, [&](auto out) { grids_.read(*grid, cells_, out); })
        .data();
  }

  const float* mid_range_zeros() {
    const std::span<float> zeros = arena_->allocate<float>(cells_.size());
    for (u64 r = 0; r < cells_.rows; ++r) {
      const u32 middle = 1U << (packed_groups_[cells_.row + r].bits - 1);
      std::ranges::fill(zeros.subspan(r * cells_.columns, cells_.columns),
                        static_cast<float>(middle));
    }
    return zeros.data();
  }

  std::span<float> load_vector(Role role, u64 first, u64 count, std::string_view what) {
    const Parameter* vector = recipe_.find(role);
    if (!vector) return {};
    return load_floats(count, what, [&](auto out) { grids_.read_vector(*vector, first, out); });
  }

  void load_factors() {
    slice_.table = load_vector(Role::codebook, 0, codebook_size, "table entry").data();
    slice_.column_factors =
        load_vector(Role::column_factor, rect_.column, rect_.columns, "input scale").data();
    if (!slice_.column_factors && recipe_.has_column_factors()) {
      const auto fill = [&](auto out) { std::ranges::fill(out, matrix_factor()); };
      slice_.column_factors = load_floats(rect_.columns, "factor", fill).data();
    }
    const auto divisors = load_vector(Role::row_divisor, rect_.row, rect_.rows, "activation scale");
    if (std::ranges::count(divisors, 0.0F) > 0) refuse("activation scale", 0, "it is a divisor");
    slice_.row_divisors = divisors.data();
  }

  float matrix_factor() {
    const Parameter* factor = recipe_.find(Role::matrix_factor);
    if (!factor) return recipe_.factor;
    return grids_.read_matrix_value(*factor) /
           grids_.read_matrix_value(*recipe_.find(Role::matrix_factor_divisor));
  }

  void load_codes() {
    const u64 bytes = code_rows_.size() * slice_.pitch;
    u8* codes = arena_->allocate<u8>(bytes + code_padding).data();
    std::memset(codes + bytes, 0, code_padding);
    slice_.codes = codes;
    const Stripes stripes = code_bytes(recipe_, matrix_, code_rows_, rect_).stripes;
    if (recipe_.word_bytes != 4) return load_other_words(stripes, codes);
    recipe_.codes().file->read(stripes, codes);
  }

  /// Each column's stream is the same whatever the word size, so its bytes only need regrouping.
  void load_other_words(const Stripes& stripes, u8* codes) const {
    std::vector<u8> words(stripes.count * stripes.length);
    recipe_.codes().file->read(stripes, words.data());
    const u64 word = recipe_.word_bytes;
    const u64 first = 4 * code_rows_.begin / word;
    for (u64 byte = 4 * code_rows_.begin; byte < 4 * code_rows_.end; ++byte) {
      u8* to = codes + (byte / 4 - code_rows_.begin) * slice_.pitch + byte % 4;
      const u64 row = byte / word - first;
      for (u64 c = 0; c < rect_.columns; ++c)
        to[4 * c] = row < stripes.count ? words[row * stripes.length + c * word + byte % word] : 0;
    }
  }

  // These two look at the bits without branching, so that the compiler can vectorise them.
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

  void check_powers_of_two(std::span<const float> scales) const {
    const auto is_allowed = [](float scale) {
      const u32 mantissa = bits_of(scale) & 0x7F'FFFF;
      return scale == 0 || (scale > 0 && (mantissa == 0 || std::has_single_bit(bits_of(scale))));
    };
    if (const auto bad = std::ranges::find_if_not(scales, is_allowed); bad != scales.end())
      refuse("scale", *bad, "MXFP4 scales must be powers of two");
  }

  [[noreturn]] void refuse(std::string_view what, float value, std::string_view rule) const {
    std::vector<std::string> parts;
    for (const StoredTensor* part : std::span(recipe_.parts).subspan(1))
      parts.push_back(quote(part->name));
    fail(Code::bad_scale, {recipe_.codes().file->path(), name_},
         "{} has a bad {}, {}: {}; it comes from {}, which may be damaged", quote(name_), what,
         is_nan(value) ? "NaN" : fmt::format("{}", value), rule, join(parts));
  }

  const std::string& name_;
  const Recipe& recipe_;
  GridReader grids_;
  u64 matrix_;
  Rect rect_;
  Interval code_rows_;
  Rect cells_;
  std::vector<PackedGroup> packed_groups_;
  std::vector<RowAddress> addresses_;
  std::vector<u32> column_groups_;
  Arena* arena_ = nullptr;
  Slice slice_;
  u64 zero_scales_ = 0;
};

}  // namespace

LoadedSlice load_slice(const std::string& name, const Recipe& recipe, const Region& region,
                       RangeReader& reader, Decoder& decoder) {
  thread_local std::vector<ByteRange> ranges;
  list_byte_ranges(recipe, region, ranges);
  reader.expect(std::span(ranges).subspan(1));  // The codes go straight into the arena.
  return SliceLoader(name, recipe, region, reader).load(decoder);
}

}  // namespace unquant
