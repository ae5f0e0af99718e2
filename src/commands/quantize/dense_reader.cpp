#include "commands/quantize/dense_reader.h"

#include "base/text.h"
#include "base/threads.h"
#include "engine/view.h"
#include "tensor/byte_ranges.h"

namespace unquant::encode {
namespace {

/// How much is read at once where only a part of it is wanted.
constexpr u64 sifted_bytes = 2 * MiB;

/// Copies every other value.
template <u64 width>
void take_alternate(const u8* from, u64 count, u8* to) {
  for (u64 i = 0; i < count; ++i) std::memcpy(to + i * width, from + 2 * i * width, width);
}

/// Has no mapping unless `units` of a weight are one run of a file, in the type that is wanted.
Slab map_units(const Weight& weight, Interval units, u64 pitch) {
  for (const auto& [segment, dense] : weight.sources) {
    if (units.begin < segment->first || units.end > segment->first + segment->count) continue;
    if (segment->run != segment->stride || dense->segments.size() != 1 ||
        !dense->can_be_copied_as(weight.dtype))
      break;
    const u64 begin =
        dense->segments.front().first + segment->offset + units.begin - segment->first;
    const auto [tensor, bytes] = plain_bytes(dense->first_codes(), {begin, begin + units.size()});
    return Slab::map(*tensor->file, bytes.offset, bytes.length, pitch);
  }
  return {};
}

}  // namespace

Medium medium_of(const OutputTensor& tensor) {
  Medium medium = Medium::memory;
  for (const Segment& segment : tensor.segments)
    medium = std::max(medium, segment.recipe.codes().file->medium());
  return medium;
}

bool DenseReader::read(const View& view, Interval units, u8* out) {
  const OutputTensor& tensor = *view.tensor;
  if (view.verbatim && tensor.segments.size() == 1) {
    const u64 first = tensor.segments.front().first;
    const ByteRange range =
        plain_bytes(tensor.first_codes(), {first + units.begin, first + units.end});
    range.tensor->file->read(range.stripes, out);
    return true;
  }

  bool finite = true;
  std::optional<Task> task = Task{view, units.begin, units.end};
  while (const auto chunk =
             reader_.next([&](bool /*may_wait*/) { return std::exchange(task, std::nullopt); })) {
    check_interrupt();
    const Anomalies& seen = chunk->anomalies;
    if (seen.zero_scales > 0 && !policy_.allows(Code::zero_scale))
      throw Error(zero_scale_finding(tensor));
    if (seen.overflows > 0) {
      fail(Code::overflow, tensor.location(), "{} has finite values that overflow {}",
           quote(tensor.name), dtype_name(seen.f32_overflows > 0 ? DType::F32 : view.output.dtype));
    }
    zero_scales_ += seen.zero_scales;
    finite = finite && seen.nans + seen.infinities == 0;
    out = std::ranges::copy(chunk->bytes, out).out;
  }
  return finite;
}

Slab DenseReader::read(const Weight& weight, u64 matrix, const Rect& rect) {
  const Recipe& recipe = weight.recipe();
  const u64 width = dtype_width(weight.dtype);
  const u64 length = dense_row_length(recipe);
  const u64 first = matrix * recipe.rows * recipe.columns + rect.row * length + rect.column;
  if (may_map_ && !recipe.transposed && rect.columns == length) {
    Slab slab = map_units(weight, {first, first + rect.size()}, length * width);
    if (slab.mapping) return slab;
  }
  const Rows<u8> out{slab_.reserve(rect.size() * width), rect.columns * width};
  if (rect.columns == length) {
    read_units(weight, {first, first + rect.size()}, out.data);
    return {{out.data, out.pitch}};
  }

  // From far away, the rest of each row costs less than a read for each would.
  const bool far = is_far(medium_of(*weight.sources.front().dense));
  const u64 at_once = far ? std::max<u64>(sifted_bytes / width / length, 1) : 1;
  for (u64 row = 0; row < rect.rows; row += at_once) {
    const u64 rows = std::min(at_once, rect.rows - row);
    const u64 begin = first + row * length;
    const Interval units{begin, begin + (rows - 1) * length + rect.columns};
    u8* read = rows == 1 ? out[row] : whole_rows_.reserve(units.size() * width);
    read_units(weight, units, read);
    for (u64 i = 0; rows > 1 && i < rows; ++i)
      std::memcpy(out[row + i], read + i * length * width, out.pitch);
  }
  return {{out.data, out.pitch}};
}

void DenseReader::read_units(const Weight& weight, Interval units, u8* out) {
  for (const Source& source : weight.sources) {
    const u64 first = source.segment->first;
    const u64 begin = std::max(units.begin, first);
    const u64 end = std::min(units.end, first + source.segment->count);
    if (begin < end)
      read_source(source, weight.dtype, {begin - first, end - first},
                  out + (begin - units.begin) * dtype_width(weight.dtype));
  }
}

void DenseReader::read_source(const Source& source, DType dtype, Interval units, u8* out) {
  const Segment& segment = *source.segment;
  const View view{source.dense, {dtype}, source.dense->can_be_copied_as(dtype)};
  const auto place = [&](u64 i) {
    return segment.offset + i / segment.run * segment.stride + i % segment.run;
  };
  if (units.begin / segment.run == (units.end - 1) / segment.run) {
    read(view, {place(units.begin), place(units.end - 1) + 1}, out);
    return;
  }

  // The segment takes turns with others, whose values are read too and passed over.
  const u64 width = dtype_width(dtype);
  const u64 most = std::max<u64>(sifted_bytes / width * segment.run / segment.stride, 1);
  const bool alternates = segment.run == 1 && segment.stride == 2 && width <= 4;
  for (u64 i = units.begin; i < units.end;) {
    const u64 end = std::min(i + most, units.end);
    const Interval span{place(i), place(end - 1) + 1};
    read(view, span, woven_.reserve(span.size() * width));
    while (i < end) {
      const u64 count = alternates ? end - i : std::min(end - i, segment.run - i % segment.run);
      const u8* from = woven_.data() + (place(i) - span.begin) * width;
      if (alternates) {
        (width == 2 ? take_alternate<2> : take_alternate<4>)(from, count, out);
      } else {
        std::memcpy(out, from, count * width);
      }
      out += count * width;
      i += count;
    }
  }
}

}  // namespace unquant::encode
