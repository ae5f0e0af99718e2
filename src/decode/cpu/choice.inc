// Which loop takes a slab, and the staged fallback for those that none does. Included once for each
// SIMD target.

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
