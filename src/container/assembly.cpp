#include "container/assembly.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/buffer.h"
#include "base/hash.h"
#include "base/text.h"
#include "base/tuning.h"

namespace unquant {
namespace {

/// How much is read at a time to be rearranged. It stays in the second-level cache.
constexpr u64 rearranged_bytes = 256 * KiB;

/// One axis of a copy, with the distances between its elements in bytes.
struct CopyAxis {
  u64 length;
  u64 from;
  u64 to;
};
using CopyAxes = std::span<const CopyAxis>;

/// Runs of `run` bytes, one for each index of the axes.
struct BoxCopy {
  const Input* file;
  u64 offset;
  std::vector<CopyAxis> axes;  ///< By their distances in the file, largest first.
  u64 run;
  u64 target;  ///< In bytes, from the start of all that is being read.
};

/// Puts the axes in the file's order, and makes one run of those that are contiguous on both sides.
void simplify(BoxCopy& copy) {
  std::erase_if(copy.axes, [](const CopyAxis& axis) { return axis.length == 1; });
  std::ranges::stable_sort(copy.axes, std::greater<>(), &CopyAxis::from);
  while (!copy.axes.empty() && copy.axes.back().from == copy.run &&
         copy.axes.back().to == copy.run) {
    copy.run *= copy.axes.back().length;
    copy.axes.pop_back();
  }
}

u64 span_in_file(CopyAxes axes, u64 run) {
  for (const CopyAxis& axis : axes) run += (axis.length - 1) * axis.from;
  return run;
}

template <u64 fixed_run>
void copy_runs(const u8* from, u8* to, CopyAxis axis, u64 run) {
  for (u64 i = 0; i < axis.length; ++i)
    std::memcpy(to + i * axis.to, from + i * axis.from, fixed_run != 0 ? fixed_run : run);
}

void rearrange(const u8* from, u8* to, CopyAxis outer, CopyAxes inner, u64 run) {
  if (inner.empty()) {
    // A copy of a known size needs no call.
    const auto copy = run == 1   ? copy_runs<1>
                      : run == 2 ? copy_runs<2>
                      : run == 4 ? copy_runs<4>
                                 : copy_runs<0>;
    return copy(from, to, outer, run);
  }
  for (u64 i = 0; i < outer.length; ++i)
    rearrange(from + i * outer.from, to + i * outer.to, inner.front(), inner.subspan(1), run);
}

void read_box(const Input& file, u64 offset, CopyAxes axes, u64 run, u8* out) {
  if (axes.empty()) return file.read(offset, {out, run});
  const CopyAxis outer = axes.front();
  const CopyAxes inner = axes.subspan(1);
  const u64 span = span_in_file(inner, run);
  if (span > rearranged_bytes) {
    for (u64 i = 0; i < outer.length; ++i)
      read_box(file, offset + i * outer.from, inner, run, out + i * outer.to);
    return;
  }
  thread_local Buffer stored;
  u8* memory = stored.reserve(rearranged_bytes);
  const u64 most = rearranged_bytes / span;
  for (u64 done = 0; done < outer.length; done += most) {
    const u64 count = std::min(most, outer.length - done);
    const Stripes stripes{offset + done * outer.from, span, outer.from, count};
    // The rows of a view may overlap, or even coincide, and stripes may not.
    if (outer.from < span) file.read(stripes.offset, {memory, stripes.span()});
    if (outer.from >= span) file.read(stripes, memory);
    rearrange(memory, out + done * outer.to, {count, std::min(outer.from, span), outer.to}, inner,
              run);
  }
}

FileInfo resized(FileInfo info, u64 size) {
  info.size = size;
  return info;
}

}  // namespace

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

Assembly::Assembly(Shape shape, u64 width, std::vector<Piece> pieces)
    : Input(pieces.front().file->path(),
            resized(pieces.front().file->info(), element_count(shape) * width)),
      shape_(std::move(shape)),
      strides_(row_major_strides(shape_)),
      width_(width),
      pieces_(std::move(pieces)) {
  std::ranges::sort(pieces_, {}, &Piece::origin);
  for (const Piece& piece : pieces_) tallest_ = std::max(tallest_, piece.shape.front());
}

/// Cuts a range of elements into boxes, and calls `visit` with each piece's share of each box.
void Assembly::for_each_part(u64 first, u64 count, const auto& visit) const {
  const size_t rank = shape_.size();
  Shape origin(rank);
  Shape extent(rank);
  BoxCopy copy{};
  for (u64 at = first, end = first + count; at < end; at += element_count(extent)) {
    // The largest box that starts at `at`: one index of the axes before `cut`, and all after it.
    size_t cut = 0;
    while (at % strides_[cut] != 0 || end - at < strides_[cut]) ++cut;
    for (size_t axis = 0; axis < rank; ++axis) {
      origin[axis] = at / strides_[axis] % shape_[axis];
      extent[axis] = axis < cut ? 1 : shape_[axis] - origin[axis];
    }
    extent[cut] = std::min(extent[cut], (end - at) / strides_[cut]);

    auto piece = std::ranges::partition_point(
        pieces_, [&](const Piece& each) { return each.origin[0] + tallest_ <= origin[0]; });
    for (; piece != pieces_.end() && piece->origin[0] < origin[0] + extent[0]; ++piece) {
      copy.file = piece->file;
      copy.offset = piece->offset;
      copy.run = width_;
      copy.target = (at - first) * width_;
      copy.axes.clear();
      for (size_t axis = 0; axis < rank; ++axis) {
        const u64 low = std::max(origin[axis], piece->origin[axis]);
        const u64 high =
            std::min(origin[axis] + extent[axis], piece->origin[axis] + piece->shape[axis]);
        if (low >= high) break;
        copy.axes.push_back({high - low, piece->strides[axis] * width_, strides_[axis] * width_});
        copy.offset += (low - piece->origin[axis]) * copy.axes.back().from;
        copy.target += (low - origin[axis]) * copy.axes.back().to;
      }
      if (copy.axes.size() < rank) continue;
      simplify(copy);
      visit(copy);
    }
  }
}

void Assembly::read_bytes(u64 offset, u64 length, u8* out) const {
  const auto read_elements = [&](u64 first, u64 count, u8* to) {
    for_each_part(first, count, [&](const BoxCopy& copy) {
      read_box(*copy.file, copy.offset, copy.axes, copy.run, to + copy.target);
    });
  };
  while (length > 0) {
    const u64 skipped = offset % width_;
    u64 done = round_down(length, width_);
    if (skipped == 0 && done > 0) {
      read_elements(offset / width_, done / width_, out);
    } else {
      u8 element[sizeof(u64)];
      read_elements(offset / width_, 1, element);
      done = std::min(length, width_ - skipped);
      std::memcpy(out, element + skipped, done);
    }
    offset += done;
    out += done;
    length -= done;
  }
}

void Assembly::read(const Stripes& stripes, u8* out) const {
  // Only stripes with gaps need to know the medium, and asking for it takes a lock.
  const bool fetches_gaps = stripes.span() > stripes.bytes() && is_far(medium());
  read_with_gaps(
      stripes, fetches_gaps ? large_read_bytes : 0, out,
      [&](u64 offset, std::span<u8> run) { read_bytes(offset, run.size(), run.data()); });
}

void Assembly::release(u64 offset, u64 length) const {
  const u64 first = offset / width_;
  for_each_part(first, (offset + length) / width_ - first, [](const BoxCopy& copy) {
    // A part with gaps is not released, because later reads need the bytes in them.
    u64 bytes = copy.run;
    for (const CopyAxis& axis : copy.axes) bytes *= axis.length;
    if (span_in_file(copy.axes, copy.run) == bytes) copy.file->release(copy.offset, bytes);
  });
}

namespace {

/// A checksum of a box's elements that adds up: each index of each axis has a pseudo-random weight,
/// and an element counts as the product of those of its indexes. So pieces that cover a tensor
/// exactly once have the sum that it has, and no two need be compared.
class CoverageSum {
 public:
  void add(const Shape& origin, const Shape& shape) {
    u64 product = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const u64 weights =
          weight_below(axis, origin[axis] + shape[axis]) + prime - weight_below(axis, origin[axis]);
      product = static_cast<u64>(Wide{product} * weights % prime);
    }
    sum_ = (sum_ + product) % prime;
  }
  bool operator==(const CoverageSum&) const = default;

 private:
  __extension__ using Wide = unsigned __int128;
  static constexpr u64 prime = (u64{1} << 61) - 1;

  static u64 weight_below(u64 axis, u64 index) {
    const std::array key{axis, index};
    return hash_of_text({reinterpret_cast<const char*>(key.data()), sizeof key}) % prime;
  }

  u64 sum_ = 0;
};

void check_coverage(const Location& location, const Shape& shape, std::span<const Piece> pieces) {
  const u64 total = element_count(shape);
  u64 covered = 0;
  CoverageSum sum;
  for (const Piece& piece : pieces) {
    bool is_inside = piece.origin.size() == shape.size() && piece.shape.size() == shape.size();
    for (size_t axis = 0; is_inside && axis < shape.size(); ++axis) {
      is_inside =
          piece.shape[axis] <= shape[axis] && piece.origin[axis] <= shape[axis] - piece.shape[axis];
    }
    if (!is_inside) {
      fail(Code::bad_pickle, location, "{} is {}, and has no room for a piece of {} at {}",
           quote(location.tensor), shape_text(shape), shape_text(piece.shape),
           shape_text(piece.origin));
    }
    covered = std::min(covered + element_count(piece.shape), total + 1);
    if (pieces.size() > 1) sum.add(piece.origin, piece.shape);
  }
  if (covered < total) {
    fail(Code::hole, location, "the pieces of {} lack {} of its {}; a rank's part may be lost",
         quote(location.tensor), with_commas(total - covered), count_of(total, "value"));
  }
  if (pieces.size() < 2) return;
  CoverageSum whole;
  whole.add(Shape(shape.size()), shape);
  if (covered > total || sum != whole) {
    fail(Code::overlap, location, "the pieces of {} overlap; they may be from different saves",
         quote(location.tensor));
  }
}

bool has_strides(const Piece& piece, const Shape& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (piece.shape[axis] > 1 && piece.strides[axis] != strides[axis]) return false;
  }
  return true;
}

/// The tensor as its file has it, if that is in one run with its last two axes swapped.
std::shared_ptr<const StoredTensor> find_transposed(StoredTensor tensor, const Piece& piece) {
  const size_t rank = tensor.rank();
  if (rank < 2 || piece.shape != tensor.shape) return nullptr;
  std::swap(tensor.shape[rank - 2], tensor.shape[rank - 1]);
  Shape strides = row_major_strides(tensor.shape);
  std::swap(strides[rank - 2], strides[rank - 1]);
  return has_strides(piece, strides) ? std::make_shared<const StoredTensor>(tensor) : nullptr;
}

}  // namespace

void add_assembled(Header& header, const Location& location, DType dtype, const Shape& shape,
                   std::vector<Piece> pieces) {
  const auto bytes = checked_product(shape, dtype_width(dtype));
  if (!bytes || *bytes > INT64_MAX)
    fail(Code::size_overflow, location, "the size of {} overflows", quote(location.tensor));
  if (pieces.empty()) fail(Code::hole, location, "{} has no pieces", quote(location.tensor));
  StoredTensor tensor{location.tensor, dtype, shape, pieces.front().file, 0, *bytes};
  const bool is_flat =
      std::ranges::all_of(pieces, [](const Piece& piece) { return piece.shape.size() == 1; });
  const Shape layout = is_flat ? Shape{element_count(shape)} : shape;
  std::erase_if(pieces, [](const Piece& piece) { return element_count(piece.shape) == 0; });
  check_coverage(location, layout, pieces);

  if (pieces.size() == 1) {
    tensor.file = pieces.front().file;
    tensor.offset = pieces.front().offset;
  }
  if (pieces.size() > 1 || (*bytes > 0 && !has_strides(pieces[0], row_major_strides(layout)))) {
    if (pieces.size() == 1) tensor.transposed = find_transposed(tensor, pieces.front());
    tensor.assembly =
        std::make_shared<const Assembly>(layout, dtype_width(dtype), std::move(pieces));
    tensor.file = tensor.assembly.get();
    tensor.offset = 0;
  }
  header.tensors.push_back(std::move(tensor));
}

}  // namespace unquant
