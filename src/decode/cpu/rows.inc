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

template <class Coder>
bool suits(const Slab& slab, const Rect& rect) {
  return (rect.column | rect.columns | slab.block_columns | slab.column_phase) % Coder::width == 0;
}

// These two compute only what palettes cannot do.

template <class Out>
bool decode_e2m1(const Slab& slab, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  if constexpr (!std::is_same_v<Out, F32>) {
    using Wide = E2m1Coder<Out, 32>;
    using Narrow = E2m1Coder<Out, 16>;
    const Kernel<Out> by_palette = suits<Wide>(slab, rect) ? run_coder<Wide> : run_coder<Narrow>;
    const bool suited = slab.coding.packing == Packing::stream && suits<Narrow>(slab, rect);
    if (suited && by_palette(slab, rect, out, pitch)) return true;
  }
  return decode_runs<E2m1Source, Out>(slab, rect, out, pitch);
}

template <class Out>
bool decode_e4m3(const Slab& slab, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  if constexpr (std::is_same_v<Out, Bf16>) {
    if (suits<E4m3ToBf16Coder>(slab, rect) && run_coder<E4m3ToBf16Coder>(slab, rect, out, pitch))
      return true;
  }
  return decode_runs<E4m3Source, Out>(slab, rect, out, pitch);
}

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

/// Null for the codings that have no vector form.
template <class Out>
Kernel<Out> run_kernel_for(const Coding& coding) {
  if (coding.packing == Packing::whole_words || coding.packing == Packing::down_columns)
    return nullptr;
  switch (coding.element) {
    case Element::f64: return decode_runs<F64Source, Out>;
    case Element::f32: return decode_runs<F32Source, Out>;
    case Element::f16: return decode_runs<F16Source, Out>;
    case Element::bf16: return decode_runs<Bf16Source, Out>;
    case Element::e4m3: return decode_e4m3<Out>;
    case Element::e4m3fnuz: return decode_runs<E4m3fnuzSource, Out>;
    case Element::e5m2: return decode_runs<E5m2Source, Out>;
    case Element::e2m1: return decode_e2m1<Out>;
    case Element::table: return decode_runs<TableSource, Out>;
    case Element::signed_byte: return decode_runs<IntegerSource<SignedBytes>, Out>;
    case Element::integer:
      return coding.bits == 4 ? decode_runs<IntegerSource<Nibbles>, Out>
                              : decode_runs<IntegerSource<Fields>, Out>;
    default: return nullptr;
  }
}

/// A slab of codes alone, with the scale of one that `decode_runs` needs.
inline Slab unscaled(const Coding& coding, const void* codes, u64 pitch, const float* table) {
  static constexpr float one = 1;
  return {.coding = coding,
          .codes = static_cast<const u8*>(codes),
          .pitch = pitch,
          .table = table,
          .scales = &one};
}

/// Applies the grids and factors to `count` values of a row, in loops that the compiler vectorises.
inline void apply_parameters(const Slab& slab, u64 row, u64 column, u64 count,
                             float* HWY_RESTRICT values) {
  const u64 first_cell = first_cell_of(slab, row);
  if (slab.column_groups) {
    const u32* groups = slab.column_groups + column;
    for (u64 i = 0; i < count; ++i) values[i] = apply_cell(slab, first_cell + groups[i], values[i]);
  } else if (slab.block_columns == 1) {
    const u64 cell = first_cell + column;
    for (u64 i = 0; i < count; ++i) values[i] = apply_cell(slab, cell + i, values[i]);
  } else {
    u64 group = group_of_column(slab, column);
    for (u64 i = 0; i < count; ++group) {
      const u64 stop =
          std::min((group + 1) * slab.block_columns - slab.column_phase - column, count);
      for (; i < stop; ++i) values[i] = apply_cell(slab, first_cell + group, values[i]);
    }
  }
  if (!slab.column_factors && !slab.row_divisors) return;
  for (u64 i = 0; i < count; ++i) values[i] = apply_factors(slab, row, column + i, values[i]);
}

/// Everything else, in three passes over a few floats: unpack, scale, round.
template <class Out>
bool decode_staged(const Slab& slab, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  constexpr u64 most = 512;
  HWY_ALIGN float values[most];
  const Kernel<F32> unpack = run_kernel_for<F32>(slab.coding);
  const Slab codes = unscaled(slab.coding, slab.codes, slab.pitch, slab.table);
  const Slab staged = unscaled(Coding{}, values, 0, nullptr);

  bool finite = true;
  for (u64 r = 0; r < rect.rows; ++r) {
    for (u64 done = 0; done < rect.columns; done += most) {
      const Rect part{rect.row + r, rect.column + done, 1, std::min(most, rect.columns - done)};
      if (unpack) {
        finite &= unpack(codes, part, reinterpret_cast<u32*>(values), 0);
      } else {
        for (u64 i = 0; i < part.columns; ++i)
          values[i] = code_value(slab, part.row, part.column + i);
      }
      apply_parameters(slab, part.row, part.column, part.columns, values);
      finite &=
          decode_runs<F32Source, Out>(staged, {0, 0, 1, part.columns}, out + r * pitch + done, 0);
    }
  }
  return finite;
}

template <class Out>
Kernel<Out> kernel_for(const Slab& slab) {
  if (slab.column_groups || slab.column_factors || slab.row_divisors) return decode_staged<Out>;
  if (slab.zeros && !slab.biases && slab.block_columns == 1) {
    if (slab.coding.packing == Packing::down_columns) return decode_word_rows<Out>;
    if (slab.coding.packing == Packing::awq && slab.coding.offset == 0) return decode_awq<Out>;
  }
  const Element element = slab.coding.element;
  const bool integers = element == Element::integer || element == Element::signed_byte;
  const bool whole_steps = slab.block_columns % step == 0 && slab.column_phase % step == 0;
  const Kernel<Out> runs = run_kernel_for<Out>(slab.coding);
  return runs && whole_steps && (integers || (!slab.zeros && !slab.biases)) ? runs
                                                                            : decode_staged<Out>;
}

/// Any rectangle: `kernel` takes the whole steps, and the ragged edges go one by one.
template <class Out>
bool decode_rows(Kernel<Out> kernel, const Slab& slab, const Rect& rect, typename Out::Bits* out,
                 u64 pitch) {
  const u64 head = std::min(round_up(rect.column, step) - rect.column, rect.columns);
  const u64 body = round_down(rect.columns - head, step);
  const u64 tail = rect.columns - head - body;
  bool finite = true;
  if (head > 0)
    finite &= decode_singly<Out>(slab, {rect.row, rect.column, rect.rows, head}, out, pitch);
  if (body > 0)
    finite &= kernel(slab, {rect.row, rect.column + head, rect.rows, body}, out + head, pitch);
  if (tail > 0) {
    finite &= decode_singly<Out>(slab, {rect.row, rect.column + head + body, rect.rows, tail},
                                 out + head + body, pitch);
  }
  return finite;
}
