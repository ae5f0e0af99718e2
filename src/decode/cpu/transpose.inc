// Decoding tile by tile into the other orientation. Included once for each SIMD target.

constexpr u64 tile_rows = 32;
constexpr u64 tile_columns = 128;

/// Transposes as many columns as fit in 16 bytes, and as many rows as a vector has lanes.
/// Interleaving row i with row i + n/2, log2(n) times over, transposes each n-by-n square.
template <class T>
HWY_INLINE void transpose_block(const T* tile, T* out, u64 pitch) {
  constexpr hn::Repartition<T, FloatTag> full;
  constexpr hn::Full128<T> square;
  constexpr u64 n = 16 / sizeof(T);

  hn::Vec<decltype(full)> rows[n];
  HWY_UNROLL(8)
  for (u64 i = 0; i < n; ++i) {
#if HWY_MAX_BYTES > 16
    rows[i] = hn::Combine(full, hn::LoadU(square, tile + (i + n) * tile_columns),
                          hn::LoadU(square, tile + i * tile_columns));
#else
    rows[i] = hn::LoadU(square, tile + i * tile_columns);
#endif
  }
  HWY_UNROLL(3)
  for (u64 round = 1; round < n; round *= 2) {
    hn::Vec<decltype(full)> mixed[n];
    HWY_UNROLL(4)
    for (u64 i = 0; i < n / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(full, rows[i], rows[i + n / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(full, rows[i], rows[i + n / 2]);
    }
    HWY_UNROLL(8)
    for (u64 i = 0; i < n; ++i) rows[i] = mixed[i];
  }
  HWY_UNROLL(8)
  for (u64 i = 0; i < n; ++i) hn::StoreU(rows[i], full, out + i * pitch);
}

template <class T>
void transpose_tile(const T* tile, u64 rows, u64 columns, T* out, u64 pitch) {
  constexpr u64 block_rows = lanes * sizeof(float) / sizeof(T);
  constexpr u64 block_columns = 16 / sizeof(T);
  const u64 whole_rows = round_down(rows, block_rows);
  const u64 whole_columns = round_down(columns, block_columns);
  for (u64 c = 0; c < whole_columns; c += block_columns) {
    for (u64 r = 0; r < whole_rows; r += block_rows) {
      transpose_block(tile + r * tile_columns + c, out + c * pitch + r, pitch);
    }
  }
  if (whole_rows == rows && whole_columns == columns) return;
  for (u64 c = 0; c < columns; ++c) {
    for (u64 r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      out[c * pitch + r] = tile[r * tile_columns + c];
    }
  }
}

/// Permuted rows lie anywhere in the slab, so their words are asked for a tile ahead.
inline void prefetch_word_rows(const Slab& slab, const Rect& rect) {
  u64 last = UINT64_MAX;
  for (u64 r = rect.row; r < rect.row + rect.rows; ++r) {
    const u64 word_row = slab.row_places[r].word_row;
    if (word_row == last) continue;
    prefetch(slab.codes + word_row * slab.pitch + 4 * rect.column, 4 * rect.columns);
    last = word_row;
  }
}

template <class Out>
bool decode_as(const Slab& given, const Rect& rect, typename Out::Bits* out) {
  Slab slab = given;
  if (!slab.scales) slab.scales = unscaled({}, nullptr, 0, nullptr).scales;
  const Kernel<Out> kernel = kernel_for<Out>(slab);
  if (!slab.transposed) return decode_rows<Out>(kernel, slab, rect, out, rect.columns);

  HWY_ALIGN typename Out::Bits tile[tile_rows * tile_columns];
  bool finite = true;
  for (u64 c = 0; c < rect.columns; c += tile_columns) {
    const u64 columns = std::min(tile_columns, rect.columns - c);
    for (u64 r = 0; r < rect.rows; r += tile_rows) {
      const Rect part{rect.row + r, rect.column + c, std::min(tile_rows, rect.rows - r), columns};
      if (slab.row_places && r + 2 * tile_rows <= rect.rows) {
        prefetch_word_rows(slab, {part.row + tile_rows, part.column, tile_rows, columns});
      }
      finite &= decode_rows<Out>(kernel, slab, part, tile, tile_columns);
      transpose_tile(tile, part.rows, columns, out + c * rect.rows + r, rect.rows);
    }
  }
  return finite;
}
