// Decoding in stored orientation. Included once for each SIMD target.
//
// Each kernel writes `rect` to `out`, whose rows are `pitch` elements apart, and returns whether
// all that it wrote is finite. Except in `decode_singly`, the columns are whole steps.

template <class Out>
using Kernel = bool (*)(const Slab& slab, const Rect& rect, typename Out::Bits* out, u64 pitch);

template <class Out>
bool decode_singly(const Slab& slab, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  bool finite = true;
  for (u64 r = 0; r < rect.rows; ++r) {
    for (u64 c = 0; c < rect.columns; ++c) {
      const float value = element_value(slab, rect.row + r, rect.column + c);
      finite &= magnitude_of(value) < Out::overflow;
      out[r * pitch + c] = Out::round(value);
    }
  }
  return finite;
}

/// Narrow rectangles take a little from each of many rows, which no hardware prefetcher follows.
constexpr u64 rows_ahead = 16;
constexpr u64 cache_line = 64;

HWY_INLINE void prefetch(const void* start, u64 bytes) {
  const auto* first = static_cast<const u8*>(start);
  for (u64 done = 0; done < bytes; done += cache_line) __builtin_prefetch(first + done);
  __builtin_prefetch(first + bytes - 1);
}

/// A coder writes the results of `width` codes at a time. This one computes and rounds them.
template <class Source, class Out>
struct ComputingCoder : Source {
  using Bits = typename Out::Bits;
  static constexpr u64 width = step;
  Sink<Out> sink;

  HWY_INLINE explicit ComputingCoder(const Slab& slab) : Source(slab) {}
  HWY_INLINE void decode(const u8* row, u64 column, Bits* out) {
    sink.store(this->load(row, column), out);
  }
  HWY_INLINE bool succeeded() const { return sink.all_finite() && !this->saw_nan(); }
};

/// The common case: along a row, runs of the coder's whole widths share a grid cell.
template <class Coder>
bool run_coder(const Slab& original, const Rect& rect, typename Coder::Bits* out, u64 pitch) {
  const Slab slab = original;  // A local copy, which the stores below cannot alias.
  Coder coder(slab);
  const u64 first = rect.column;
  const u64 end = first + rect.columns;
  const u64 first_group = (first + slab.column_phase) / slab.block_columns;
  const u64 groups = (end - 1 + slab.column_phase) / slab.block_columns + 1 - first_group;
  const u64 first_run_end = (first_group + 1) * slab.block_columns - slab.column_phase;
  const u64 first_byte = first * slab.coding.bits / 8;
  const u64 row_bytes = rect.columns * slab.coding.bits / 8;
  u64 first_cell = first_cell_of(slab, rect.row) + first_group;
  u64 rows_in_block = slab.block_rows - (rect.row + slab.row_phase) % slab.block_rows;
  const u8* row = slab.codes + rect.row * slab.pitch;

  for (u64 rows = rect.rows; rows > 0; --rows, row += slab.pitch, out += pitch) {
    if (slab.transposed) {
      prefetch(row + rows_ahead * slab.pitch + first_byte, row_bytes);
      prefetch(slab.scales + first_cell + rows_ahead * slab.grid_pitch, groups * sizeof(float));
    }
    u64 cell = first_cell;
    u64 column = first;
    typename Coder::Bits* to = out;
    const auto advance = [&]() HWY_ATTR {
      coder.decode(row, column, to);
      to += Coder::width;
      column += Coder::width;
    };
    if (slab.block_columns == Coder::width) {
      while (column < end) {
        coder.enter(slab, cell++);
        advance();
      }
    }
    for (u64 run_end = first_run_end; column < end; run_end += slab.block_columns) {
      coder.enter(slab, cell++);
      for (const u64 stop = std::min(run_end, end); column < stop;) advance();
    }
    if (--rows_in_block == 0) {
      first_cell += slab.grid_pitch;
      rows_in_block = slab.block_rows;
    }
  }
  return coder.succeeded();
}

template <class Source, class Out>
constexpr Kernel<Out> decode_runs = run_coder<ComputingCoder<Source, Out>>;

/// For a vector of columns that each have a cell.
HWY_INLINE Floats apply_cells(Words codes, const float* zeros, const float* scales) {
  const Floats whole = hn::ConvertTo(floats, hn::BitCast(ints, codes));
  return hn::Mul(hn::Sub(whole, hn::LoadU(floats, zeros)), hn::LoadU(floats, scales));
}

/// AWQ: nibbles along the row, and each column has its cell.
template <class Out>
bool decode_awq(const Slab& original, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const Slab slab = original;
  const Nibbles nibbles(slab.coding);
  Sink<Out> sink;
  for (u64 r = rect.row, columns = rect.columns; r < rect.row + rect.rows; ++r, out += pitch) {
    const u8* row = slab.codes + r * slab.pitch + rect.column / 2;
    prefetch(row + rows_ahead * slab.pitch, columns / 2);
    const float* zeros = slab.zeros + first_cell_of(slab, r) + rect.column;
    const float* scales = slab.scales + (zeros - slab.zeros);
    for (u64 c = 0; c < columns; c += step) {
      sink.store({apply_cells(nibbles.at(row, c, 0), zeros + c, scales + c),
                  apply_cells(nibbles.at(row, c, 1), zeros + c + lanes, scales + c + lanes)},
                 out + c);
    }
  }
  return sink.all_finite();
}

/// GPTQ and EXL2: a row is one field of each word in a row of words, and each column has its cell.
/// With a `fixed_width`, which must be that of `rect`, the inner loop unrolls.
template <class Out, u64 fixed_width = 0>
bool decode_word_rows(const Slab& original, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const Slab slab = original;
  const u64 columns = fixed_width > 0 ? fixed_width : rect.columns;
  const u8* codes = slab.codes + 4 * rect.column;
  const float* scales = slab.scales + rect.column;
  const float* zeros = slab.zeros + rect.column;
  Sink<Out> sink;
  for (const RowPlace place : std::span(slab.row_places + rect.row, rect.rows)) {
    const u8* upper = codes + place.word_row * slab.pitch;
    const u64 first_cell = place.group * slab.grid_pitch;
    const Words shift = hn::Set(words, place.shift);
    const Words mask = hn::Set(words, (1U << place.bits) - 1);
    const auto decode_row = [&](const auto& fields_at) HWY_ATTR {
      const auto values_at = [&](u64 c) HWY_ATTR {
        return apply_cells(hn::And(fields_at(c), mask), zeros + first_cell + c,
                           scales + first_cell + c);
      };
      for (u64 c = 0; c < columns; c += step)
        sink.store({values_at(c), values_at(c + lanes)}, out + c);
    };
    const auto low_bits = [&](u64 c)
                              HWY_ATTR { return hn::Shr(load_bytes(words, upper + 4 * c), shift); };
    if (place.shift + place.bits <= 32) {
      decode_row(low_bits);
    } else {
      const Words rest = hn::Sub(hn::Set(words, 32), shift);
      decode_row([&](u64 c) HWY_ATTR {
        return hn::Or(low_bits(c), hn::Shl(load_bytes(words, upper + slab.pitch + 4 * c), rest));
      });
    }
    out += pitch;
  }
  return sink.all_finite();
}
