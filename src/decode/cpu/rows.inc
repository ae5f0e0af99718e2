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

/// The common case: along a row, runs of whole steps share a grid cell.
template <class Source, class Out>
bool decode_runs(const Slab& original, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const Slab slab = original;  // A local copy, which the stores below cannot alias.
  Source source(slab);
  Sink<Out> sink;
  const u64 end = rect.column + rect.columns;
  const u64 first_group = (rect.column + slab.column_phase) / slab.block_columns;
  const u64 first_run_end = (first_group + 1) * slab.block_columns - slab.column_phase;
  const u64 first_byte = rect.column * slab.coding.bits / 8;
  const u64 row_bytes = rect.columns * slab.coding.bits / 8;
  u64 first_cell = first_cell_of(slab, rect.row) + first_group;
  u64 rows_in_block = slab.block_rows - (rect.row + slab.row_phase) % slab.block_rows;

  for (u64 r = 0, rows = rect.rows, first = rect.column; r < rows; ++r) {
    const u8* row = slab.codes + (rect.row + r) * slab.pitch;
    if (slab.transposed) {
      prefetch(row + rows_ahead * slab.pitch + first_byte, row_bytes);
      prefetch(slab.scales + first_cell + rows_ahead * slab.grid_pitch, 1);
    }
    typename Out::Bits* to = out + r * pitch;
    u64 cell = first_cell;
    for (u64 column = first, run_end = first_run_end; column < end; run_end += slab.block_columns) {
      source.enter(slab, cell++);
      const u64 stop = std::min(run_end, end);
      do {
        sink.store(source.load(row, column), to);
        to += step;
        column += step;
      } while (column < stop);
    }
    if (--rows_in_block == 0) {
      first_cell += slab.grid_pitch;
      rows_in_block = slab.block_rows;
    }
  }
  return sink.all_finite() && !source.saw_nan();
}

/// GPTQ and EXL2: a row is one field of each word in a row of words, and each column has its cell.
template <class Out>
bool decode_word_rows(const Slab& original, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const Slab slab = original;
  Sink<Out> sink;
  for (u64 r = 0, rows = rect.rows, columns = rect.columns; r < rows; ++r) {
    const RowPlace place = slab.row_places[rect.row + r];
    const u8* upper = slab.codes + place.word_row * slab.pitch + 4 * rect.column;
    const u64 first_cell = place.group * slab.grid_pitch + rect.column;
    const float* scales = slab.scales + first_cell;
    const float* zeros = slab.zeros + first_cell;
    const Words shift = hn::Set(words, place.shift);
    const Words mask = hn::Set(words, (1U << place.bits) - 1);
    const bool straddles = place.shift + place.bits > 32;

    for (u64 c = 0; c < columns; c += step) {
      Floats values[2];
      for (u64 half = 0; half < 2; ++half) {
        const u64 at = c + half * lanes;
        Words codes = hn::Shr(load_bytes(words, upper + 4 * at), shift);
        if (straddles) {
          const Words lower = load_bytes(words, upper + slab.pitch + 4 * at);
          codes = hn::Or(codes, hn::Shl(lower, hn::Sub(hn::Set(words, 32), shift)));
        }
        const Floats whole = hn::ConvertTo(floats, hn::BitCast(ints, hn::And(codes, mask)));
        values[half] =
            hn::Mul(hn::Sub(whole, hn::LoadU(floats, zeros + at)), hn::LoadU(floats, scales + at));
      }
      sink.store({values[0], values[1]}, out + r * pitch + c);
    }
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
    case Element::e4m3: return decode_runs<E4m3Source, Out>;
    case Element::e5m2: return decode_runs<E5m2Source, Out>;
    case Element::e2m1: return decode_runs<E2m1Source, Out>;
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
  if (slab.coding.packing == Packing::down_columns) {
    const bool usual = slab.zeros && !slab.biases && slab.block_columns == 1;
    return usual ? decode_word_rows<Out> : decode_staged<Out>;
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
