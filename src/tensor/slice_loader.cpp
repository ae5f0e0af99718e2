#include "tensor/slice_loader.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/text.h"
#include "kernels/blocks/blocks.h"
#include "kernels/floats.h"

namespace unquant {
namespace {

u64 check_positive(const std::string& name, const Recipe& recipe, std::span<const float> scales) {
  u32 suspect = 0;
  for (const float scale : scales) suspect |= bits_of(scale) | (bits_of(scale) - 1);
  if (!(suspect & sign_bit)) return 0;
  u64 zeros = 0;
  for (const float scale : scales) {
    if (scale < 0) refuse_parameter(name, recipe, "scale", scale, "FP8 scales must be positive");
    if (scale == 0) ++zeros;
  }
  return zeros;
}

void check_powers_of_two(const std::string& name, const Recipe& recipe,
                         std::span<const float> scales) {
  const auto is_allowed = [](float scale) {
    const u32 mantissa = bits_of(scale) & 0x7F'FFFF;
    return scale == 0 || (scale > 0 && (mantissa == 0 || std::has_single_bit(bits_of(scale))));
  };
  if (const auto bad = std::ranges::find_if_not(scales, is_allowed); bad != scales.end())
    refuse_parameter(name, recipe, "scale", *bad, "MXFP4 scales must be powers of two");
}

}  // namespace

void refuse_parameter(const std::string& name, const Recipe& recipe, std::string_view what,
                      float value, std::string_view rule) {
  std::vector<std::string> parts;
  for (const StoredTensor* part : std::span(recipe.parts).subspan(1))
    parts.push_back(quote(part->name));
  fail(Code::bad_scale, {recipe.codes().file->path(), name},
       "{} has a bad {}, {}: {}; it comes from {}, which may be damaged", quote(name), what,
       is_nan(value) ? "NaN" : fmt::format("{}", value), rule, join(parts));
}

void check_finite(const std::string& name, const Recipe& recipe, std::span<const float> values,
                  std::string_view what) {
  // This looks at the bits without branching, so that the compiler can vectorise it.
  u32 bad = 0;
  for (const float value : values) bad |= magnitude_of(value) + (sign_bit - infinity_bits);
  if (bad & sign_bit)
    refuse_parameter(name, recipe, what, *std::ranges::find_if_not(values, is_finite),
                     "it must be finite");
}

void fail_bad_block_scale(const std::string& name, const Recipe& recipe, float scale) {
  fail(Code::bad_scale, {recipe.codes().file->path(), name},
       "{} has a block whose scale is {}; the file may be damaged", quote(name),
       is_nan(scale) ? "NaN" : fmt::format("{}", scale));
}

u64 check_scales(const std::string& name, const Recipe& recipe, std::span<const float> scales) {
  check_finite(name, recipe, scales, "scale");
  if (recipe.scale_rule == ScaleRule::power_of_two) check_powers_of_two(name, recipe, scales);
  return recipe.scale_rule == ScaleRule::positive ? check_positive(name, recipe, scales) : 0;
}

namespace {

constexpr u64 codebook_size = 16;

class SliceLoader {
 public:
  SliceLoader(const std::string& name, const Recipe& recipe, const Region& region,
              RangeReader& reader, RowMap& row_map)
      : name_(name),
        recipe_(recipe),
        reader_(reader),
        row_map_(row_map),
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

    const ByteRange codes = code_bytes(recipe_, matrix_, code_rows_, rect_);
    if (leaves_codes_in_place(recipe_, reader_, decoder)) point_at(reader_.find(codes));

    arena_ = &decoder.next_arena(arena_bytes());
    slice_.row_addresses = slice_.codes ? addresses_.data() : copy_in(addresses_);
    slice_.column_groups = copy_in<u32>(column_groups_);
    if (recipe_.has(Role::scale)) load_grids();
    load_factors();
    if (!slice_.codes) load_codes(codes);
    if (recipe_.coding.packing == Packing::blocks) check_blocks();
    return {slice_, rect_.row, rect_.column, zero_scales_};
  }

 private:
  void point_at(const Window& codes) {
    if (!codes.data) return;
    slice_.codes = codes.data;
    slice_.pitch = codes.pitch;
  }

  u64 arena_bytes() const {
    const u64 grids = 1 + (recipe_.has_zero_points() ? 1 : 0) + (recipe_.has(Role::bias) ? 1 : 0);
    const u64 floats = grids * cells_.size() + codebook_size +
                       (recipe_.has_column_factors() ? rect_.columns : 0) +
                       (recipe_.has(Role::row_divisor) ? rect_.rows : 0);
    const u64 copies = code_rows_.size() * slice_.pitch + code_padding + addresses_.size_bytes();
    return (slice_.codes ? 0 : copies) + floats * sizeof(float) +
           column_groups_.size() * sizeof(u32) + Arena::slack;
  }

  /// Narrows the words and the grid rows to those in use.
  void map_rows() {
    row_map_.update(grids_, recipe_, {rect_.row, rect_.row + rect_.rows});
    addresses_ = row_map_.addresses;
    packed_groups_ = row_map_.packed_groups;
    code_rows_ = row_map_.word_rows;
    cells_.row = row_map_.groups.begin;
    slice_.groups = cells_.rows = row_map_.groups.size();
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
  const T* copy_in(std::span<const T> values) {
    if (values.empty()) return nullptr;
    const std::span<T> copy = arena_->allocate<T>(values.size());
    std::ranges::copy(values, copy.begin());
    return copy.data();
  }

  /// Makes an array of floats in the arena, has it filled, and checks it.
  std::span<float> load_floats(u64 count, std::string_view what, const auto& fill) {
    const std::span<float> values = arena_->allocate<float>(count);
    fill(values);
    check_finite(name_, recipe_, values, what);
    return values;
  }

  void load_grids() {
    const std::span<float> scales = arena_->allocate<float>(cells_.size());
    grids_.read_scales(cells_, scales);
    zero_scales_ += check_scales(name_, recipe_, scales);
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
    if (std::ranges::count(divisors, 0.0F) > 0)
      refuse_parameter(name_, recipe_, "activation scale", 0, "it is a divisor");
    slice_.row_divisors = divisors.data();
  }

  float matrix_factor() {
    const Parameter* factor = recipe_.find(Role::matrix_factor);
    if (!factor) return recipe_.factor;
    return grids_.read_matrix_value(*factor) /
           grids_.read_matrix_value(*recipe_.find(Role::matrix_factor_divisor));
  }

  void load_codes(const ByteRange& range) {
    const u64 bytes = code_rows_.size() * slice_.pitch;
    u8* codes = arena_->allocate<u8>(bytes + code_padding).data();
    std::memset(codes + bytes, 0, code_padding);
    slice_.codes = codes;
    if (recipe_.word_bytes != 4) return load_other_words(range, codes);
    reader_.copy(range, codes);
  }

  /// Each column's stream is the same whatever the word size, so its bytes only need regrouping.
  void load_other_words(const ByteRange& range, u8* codes) const {
    const Stripes& stripes = range.stripes;
    const std::span<const u8> words = reader_.read(range);
    const u64 word = recipe_.word_bytes;
    const u64 first = 4 * code_rows_.begin / word;
    for (u64 byte = 4 * code_rows_.begin; byte < 4 * code_rows_.end; ++byte) {
      u8* to = codes + (byte / 4 - code_rows_.begin) * slice_.pitch + byte % 4;
      const u64 row = byte / word - first;
      for (u64 c = 0; c < rect_.columns; ++c)
        to[4 * c] = row < stripes.count ? words[row * stripes.length + c * word + byte % word] : 0;
    }
  }

  void check_blocks() const {
    const auto bad = find_bad_block_scale(slice_, {0, 0, rect_.rows, rect_.columns});
    if (bad) fail_bad_block_scale(name_, recipe_, *bad);
  }

  const std::string& name_;
  const Recipe& recipe_;
  RangeReader& reader_;
  RowMap& row_map_;
  GridReader grids_;
  u64 matrix_;
  Rect rect_;
  Interval code_rows_;
  Rect cells_;
  std::span<const PackedGroup> packed_groups_;
  std::span<const RowAddress> addresses_;
  std::vector<u32> column_groups_;
  Arena* arena_ = nullptr;
  Slice slice_;
  u64 zero_scales_ = 0;
};

}  // namespace

bool leaves_codes_in_place(const Recipe& recipe, const RangeReader& reader,
                           const Decoder& decoder) {
  return decoder.reads_in_place() && reader.has_batch() && recipe.word_bytes == 4;
}

LoadedSlice load_slice(const std::string& name, const Recipe& recipe, const Region& region,
                       RangeReader& reader, RowMap& rows, Decoder& decoder) {
  return SliceLoader(name, recipe, region, reader, rows).load(decoder);
}

}  // namespace unquant
