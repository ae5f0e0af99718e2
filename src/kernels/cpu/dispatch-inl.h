// Which loop decodes a slice, and a slower one for the combinations that have none of their own.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_DISPATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_DISPATCH_INL_H
#undef UNQUANT_KERNELS_CPU_DISPATCH_INL_H
#else
#define UNQUANT_KERNELS_CPU_DISPATCH_INL_H
#endif

#include "kernels/cpu/lookup-inl.h"
#include "kernels/cpu/rotation-inl.h"
#include "kernels/cpu/staged-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

template <class Step>
bool suits(const Slice& slice, const Rect& rect) {
  return (rect.column | rect.columns | slice.block_columns | slice.column_phase) % Step::width == 0;
}

// These three try table lookup first, and compute the values if that does not apply.

template <class Reader, class Out>
bool decode_nibbles(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  if constexpr (!std::is_same_v<Out, F32>) {
    using Lookup = GroupLookup<ComputingStep<Reader, Out>>;
    const bool suited = slice.coding.packing != Packing::interleaved && slice.block_columns >= 32 &&
                        suits<Lookup>(slice, rect);
    if (suited && run_steps<Lookup>(slice, rect, out, pitch)) return true;
  }
  return decode_runs<Reader, Out>(slice, rect, out, pitch);
}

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
    // A lookup takes more codes at a time than computing does, so a step may be left over.
    const Rect most{rect.row, rect.column, rect.rows,
                    round_down(rect.columns, E4m3ToBf16Lookup::width)};
    const Rect rest{rect.row, rect.column + most.columns, rect.rows, rect.columns - most.columns};
    if (most.columns > 0 && suits<E4m3ToBf16Lookup>(slice, most) &&
        run_steps<E4m3ToBf16Lookup>(slice, most, out, pitch))
      return rest.columns == 0 ||
             decode_runs<E4m3Reader, Out>(slice, rest, out + most.columns, pitch);
  }
  return decode_runs<E4m3Reader, Out>(slice, rect, out, pitch);
}

/// Null for codes that are packed down columns.
template <class Out>
Kernel<Out> run_kernel_for(const Coding& coding) {
  if (coding.packing == Packing::down_columns) return nullptr;
  if (coding.packing == Packing::whole_words) return decode_runs<IntegerReader<WordFields>, Out>;
  switch (coding.element) {
    case Element::f64: return decode_runs<F64Reader, Out>;
    case Element::f32: return decode_runs<F32Reader, Out>;
    case Element::f16: return decode_runs<F16Reader, Out>;
    case Element::bf16: return decode_runs<Bf16Reader, Out>;
    case Element::e4m3: return decode_e4m3<Out>;
    case Element::e4m3fnuz: return decode_runs<E4m3fnuzReader, Out>;
    case Element::e5m2: return decode_runs<E5m2Reader, Out>;
    case Element::e5m2fnuz: return decode_runs<E5m2fnuzReader, Out>;
    case Element::e2m1: return decode_e2m1<Out>;
    case Element::table: return decode_nibbles<TableReader, Out>;
    case Element::signed_byte: return decode_runs<IntegerReader<SignedBytes>, Out>;
    case Element::signed_nibble: return decode_nibbles<IntegerReader<SignedNibbles>, Out>;
    case Element::integer:
      return coding.bits == 4 ? decode_nibbles<IntegerReader<Nibbles>, Out>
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

/// The kernel that applies a slice's grids as it unpacks; null if there is none.
template <class Out>
Kernel<Out> fused_kernel_for(const Slice& slice) {
  if (slice.column_groups) return nullptr;
  if (slice.zeros && !slice.biases && slice.block_columns == 1) {
    if (slice.coding.packing == Packing::down_columns) return decode_word_rows<Out>;
    if (slice.coding.packing == Packing::interleaved && slice.coding.offset == 0)
      return decode_interleaved<Out>;
  }
  const Element element = slice.coding.element;
  const bool integers = element == Element::integer || element == Element::signed_byte ||
                        element == Element::signed_nibble;
  const bool whole_steps = slice.block_columns % step == 0 && slice.column_phase % step == 0;
  if (!whole_steps || (!integers && (slice.zeros || slice.biases))) return nullptr;
  if (element == Element::signed_byte && !slice.zeros && !slice.biases)
    return decode_runs<SymmetricByteReader, Out>;
  return run_kernel_for<Out>(slice.coding);
}

/// Fills a stage with the values of its codes, before any grid.
inline bool unpack_stage(const Slice& slice, Stage& stage) {
  const Rect& rect = stage.rect;
  if (const Kernel<F32> unpack = run_kernel_for<F32>(slice.coding)) {
    return unpack(unscaled(slice.coding, slice.codes, slice.pitch, slice.table), rect,
                  reinterpret_cast<u32*>(stage.values), stage_columns);
  }
  for (u64 r = 0; r < rect.rows; ++r) {
    for (u64 c = 0; c < rect.columns; ++c)
      stage.values[r][c] = code_value(slice, rect.row + r, rect.column + c);
  }
  return true;
}

/// Everything that no kernel does in one pass.
template <class Out>
bool decode_staged(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const Kernel<F32> fused = fused_kernel_for<F32>(slice);
  thread_local Stage stage{};
  MappedGrids mapped;
  bool finite = true;
  for (u64 r = 0; r < rect.rows; r += stage_rows) {
    const u64 rows = std::min(stage_rows, rect.rows - r);
    if (slice.column_groups) mapped.enter(slice, rect.row + r, rows);
    for (u64 c = 0; c < rect.columns; c += stage_columns) {
      stage.rect = {rect.row + r, rect.column + c, rows, std::min(stage_columns, rect.columns - c)};
      if (fused) {
        finite &= fused(slice, stage.rect, reinterpret_cast<u32*>(stage.values), stage_columns);
      } else {
        finite &= unpack_stage(slice, stage);
        slice.column_groups ? mapped.apply(slice, stage) : apply_grids(slice, stage);
      }
      finite &= finish_stage<Out>(slice, stage, out + r * pitch + c, pitch);
    }
  }
  return finite;
}

template <class Out>
Kernel<Out> kernel_for(const Slice& slice) {
  if (slice.coding.packing == Packing::rotated) return decode_rotated<Out>;
  const Kernel<Out> fused = fused_kernel_for<Out>(slice);
  return fused && !slice.column_factors && !slice.row_divisors ? fused : decode_staged<Out>;
}

/// Any rectangle: `kernel` takes the whole steps, and the ragged edges go one by one.
template <class Out>
bool decode_rows(Kernel<Out> kernel, const Slice& slice, const Rect& rect, typename Out::Bits* out,
                 u64 pitch) {
  if (slice.coding.packing == Packing::rotated) return kernel(slice, rect, out, pitch);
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
