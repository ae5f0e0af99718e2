// Which loop decodes a slice, and a slower one for the combinations that have none of their own.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_DECODE_CPU_DISPATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_DECODE_CPU_DISPATCH_INL_H
#undef UNQUANT_DECODE_CPU_DISPATCH_INL_H
#else
#define UNQUANT_DECODE_CPU_DISPATCH_INL_H
#endif

#include "decode/cpu/lookup-inl.h"
#include "decode/cpu/rows-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

template <class Step>
bool suits(const Slice& slice, const Rect& rect) {
  return (rect.column | rect.columns | slice.block_columns | slice.column_phase) % Step::width == 0;
}

// These two try table lookup first, and compute the values if that does not apply.

template <class Out>
bool decode_e2m1(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  if constexpr (!std::is_same_v<Out, F32>) {
    using Wide = E2m1Lookup<Out, 32>;
    using Narrow = E2m1Lookup<Out, 16>;
    const Kernel<Out> by_lookup = suits<Wide>(slice, rect) ? run_steps<Wide> : run_steps<Narrow>;
    const bool suited = slice.coding.packing == Packing::stream && suits<Narrow>(slice, rect);
    if (suited && by_lookup(slice, rect, out, pitch)) return true;
  }
  return decode_runs<E2m1Reader, Out>(slice, rect, out, pitch);
}

template <class Out>
bool decode_e4m3(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  if constexpr (std::is_same_v<Out, Bf16>) {
    if (suits<E4m3ToBf16Lookup>(slice, rect) &&
        run_steps<E4m3ToBf16Lookup>(slice, rect, out, pitch))
      return true;
  }
  return decode_runs<E4m3Reader, Out>(slice, rect, out, pitch);
}

/// Null for the codings that have no vector form.
template <class Out>
Kernel<Out> run_kernel_for(const Coding& coding) {
  if (coding.packing == Packing::whole_words || coding.packing == Packing::down_columns)
    return nullptr;
  switch (coding.element) {
    case Element::f64: return decode_runs<F64Reader, Out>;
    case Element::f32: return decode_runs<F32Reader, Out>;
    case Element::f16: return decode_runs<F16Reader, Out>;
    case Element::bf16: return decode_runs<Bf16Reader, Out>;
    case Element::e4m3: return decode_e4m3<Out>;
    case Element::e4m3fnuz: return decode_runs<E4m3fnuzReader, Out>;
    case Element::e5m2: return decode_runs<E5m2Reader, Out>;
    case Element::e2m1: return decode_e2m1<Out>;
    case Element::table: return decode_runs<TableReader, Out>;
    case Element::signed_byte: return decode_runs<IntegerReader<SignedBytes>, Out>;
    case Element::integer:
      return coding.bits == 4 ? decode_runs<IntegerReader<Nibbles>, Out>
                              : decode_runs<IntegerReader<Fields>, Out>;
    default: return nullptr;
  }
}

/// A slice of codes alone, with the scale of one that `decode_runs` needs.
inline Slice unscaled(const Coding& coding, const void* codes, u64 pitch, const float* table) {
  static constexpr float one = 1;
  return {.coding = coding,
          .codes = static_cast<const u8*>(codes),
          .pitch = pitch,
          .table = table,
          .scales = &one};
}

/// Applies the grids and factors to `count` values of a row, in loops that the compiler vectorises.
inline void apply_parameters(const Slice& slice, u64 row, u64 column, u64 count,
                             float* HWY_RESTRICT values) {
  const u64 first_cell = first_cell_of(slice, row);
  if (slice.column_groups) {
    const u32* groups = slice.column_groups + column;
    for (u64 i = 0; i < count; ++i)
      values[i] = apply_cell(slice, first_cell + groups[i], values[i]);
  } else if (slice.block_columns == 1) {
    const u64 cell = first_cell + column;
    for (u64 i = 0; i < count; ++i) values[i] = apply_cell(slice, cell + i, values[i]);
  } else {
    u64 group = group_of_column(slice, column);
    for (u64 i = 0; i < count; ++group) {
      const u64 stop =
          std::min((group + 1) * slice.block_columns - slice.column_phase - column, count);
      for (; i < stop; ++i) values[i] = apply_cell(slice, first_cell + group, values[i]);
    }
  }
  if (!slice.column_factors && !slice.row_divisors) return;
  for (u64 i = 0; i < count; ++i) values[i] = apply_factors(slice, row, column + i, values[i]);
}

/// Everything else, in three passes over a few floats: unpack, scale, round.
template <class Out>
bool decode_staged(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  constexpr u64 most = 512;
  HWY_ALIGN float values[most];
  const Kernel<F32> unpack = run_kernel_for<F32>(slice.coding);
  const Slice codes = unscaled(slice.coding, slice.codes, slice.pitch, slice.table);
  const Slice staged = unscaled(Coding{}, values, 0, nullptr);

  bool finite = true;
  for (u64 r = 0; r < rect.rows; ++r) {
    for (u64 done = 0; done < rect.columns; done += most) {
      const Rect part{rect.row + r, rect.column + done, 1, std::min(most, rect.columns - done)};
      if (unpack) {
        finite &= unpack(codes, part, reinterpret_cast<u32*>(values), 0);
      } else {
        for (u64 i = 0; i < part.columns; ++i)
          values[i] = code_value(slice, part.row, part.column + i);
      }
      apply_parameters(slice, part.row, part.column, part.columns, values);
      finite &=
          decode_runs<F32Reader, Out>(staged, {0, 0, 1, part.columns}, out + r * pitch + done, 0);
    }
  }
  return finite;
}

template <class Out>
Kernel<Out> kernel_for(const Slice& slice) {
  if (slice.column_groups || slice.column_factors || slice.row_divisors) return decode_staged<Out>;
  if (slice.zeros && !slice.biases && slice.block_columns == 1) {
    if (slice.coding.packing == Packing::down_columns) return decode_word_rows<Out>;
    if (slice.coding.packing == Packing::interleaved && slice.coding.offset == 0)
      return decode_interleaved<Out>;
  }
  const Element element = slice.coding.element;
  const bool integers = element == Element::integer || element == Element::signed_byte;
  const bool whole_steps = slice.block_columns % step == 0 && slice.column_phase % step == 0;
  const Kernel<Out> runs = run_kernel_for<Out>(slice.coding);
  return runs && whole_steps && (integers || (!slice.zeros && !slice.biases)) ? runs
                                                                              : decode_staged<Out>;
}

/// Any rectangle: `kernel` takes the whole steps, and the ragged edges go one by one.
template <class Out>
bool decode_rows(Kernel<Out> kernel, const Slice& slice, const Rect& rect, typename Out::Bits* out,
                 u64 pitch) {
  const u64 head = std::min(round_up(rect.column, step) - rect.column, rect.columns);
  const u64 body = round_down(rect.columns - head, step);
  const u64 tail = rect.columns - head - body;
  bool finite = true;
  if (head > 0)
    finite &= decode_singly<Out>(slice, {rect.row, rect.column, rect.rows, head}, out, pitch);
  if (body > 0)
    finite &= kernel(slice, {rect.row, rect.column + head, rect.rows, body}, out + head, pitch);
  if (tail > 0) {
    finite &= decode_singly<Out>(slice, {rect.row, rect.column + head + body, rect.rows, tail},
                                 out + head + body, pitch);
  }
  return finite;
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
