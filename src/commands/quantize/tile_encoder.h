// One worker's buffers, and what it does to a tile.
#pragma once

#include <mutex>

#include "commands/quantize/dense_reader.h"
#include "commands/quantize/scales.h"
#include "commands/quantize/tiling.h"

namespace unquant::encode {

/// What a pass over a whole weight finds out. Any thread may add to it, under the mutex.
struct Survey {
  std::mutex mutex;
  std::vector<u32> peaks;  ///< For each cell, if groups span tiles,
  std::vector<u32> old_peaks;
  std::vector<u32> outsiders;
  std::vector<u32> global_peaks;  ///< and for each global scale, if those may move.
};

/// What is decided for a whole weight before its tiles are encoded. Each part may be empty.
struct Settled {
  std::vector<float> old_globals;
  std::vector<float> new_globals;

  // Of groups that span tiles: the scales' bytes, before and after, and each one's treatment.
  std::vector<u8> old_scales;
  std::vector<u8> new_scales;
  std::vector<u8> treatments;
  u64 refitted = 0;

  /// Reads REF's global scales, and the scales of groups that span tiles.
  void read_old_scales(const Weight& weight, const Tiling& tiling);

  GlobalScales global_scales(u64 index) const;
};

/// The new bytes of a tile's ranges. They are valid until its encoder's next call.
struct EncodedTile {
  std::span<const u8> codes;
  std::span<const u8> scales;
  Tally tally;
};

class TileEncoder {
 public:
  TileEncoder(const Engine& engine, ScaleMode mode, const Policy& policy, bool may_map);

  /// `settled` has the old scales of whatever `survey` has room for.
  void survey(const Weight& weight, const Tiling& tiling, const Tile& tile, const Settled& settled,
              Survey& survey);

  /// For a weight that is dense in REF too.
  EncodedTile encode(const Weight& weight, const Tiling& tiling, const Tile& tile,
                     const Settled& settled);

  /// For a quantized weight. It writes nothing.
  UpdateSample sample(const Weight& weight, const Tiling& tiling, const Tile& tile,
                      const Settled& settled);

  /// `units` of a view. Valid until the next call.
  std::span<const u8> copy(const View& view, Interval units);

  /// How many scales of zero it has met since this was last asked.
  u64 take_zero_scales() { return std::exchange(zero_scales_, 0); }

 private:
  /// Reads REF's scales, and finds the global ones.
  void begin(const Weight& weight, const Tiling& tiling, const Tile& tile, const Settled& settled);

  /// REF's codes. Unless they are mapped, they are in `codes_`, where the new ones replace them.
  Slab load_codes();

  /// Calls `visit(rect, values)` for each patch.
  void for_each_patch(const auto& visit);

  /// Where a patch starts among the tile's bytes of codes.
  u64 offset_of(const Rect& rect) const;

  /// `codes` are those of the tile, if they are wanted. They stay packed.
  Patch load_patch(const Rect& rect, Rows<const u8> values, const Slab& codes);

  /// The loaded patch with a code to a byte, as most kernels take it.
  Patch with_byte_codes(Patch patch);

  /// Calls `visit(place, index, count)` for runs of the patch's cells, which lie at byte `place` of
  /// their tensor.
  void for_each_cell_run(const auto& visit) const;

  Surveys survey_patch(const Patch& patch);
  bool has_shrunk_group(const Patch& patch);
  Tally encode_patch(const Rect& rect, Rows<const u8> values, const Slab& old_codes);
  Outcome encode_codes(const Patch& patch, const float* scales, Rows<u8> codes);
  Outcome encode_with_old_scales(const Patch& patch, Rows<u8> codes);
  Outcome encode_with_new_scales(const Patch& patch, Rows<u8> codes);

  const Kernels& kernels_;
  ScaleMode mode_;
  const Policy& policy_;
  bool may_map_;
  u64 zero_scales_ = 0;
  DenseReader dense_;
  bool expect_refits_ = false;

  // Of the tile.
  const Weight* weight_ = nullptr;
  const Tiling* tiling_ = nullptr;
  const Settled* settled_ = nullptr;
  Tile tile_;
  GlobalScales global_;
  Buffer codes_;
  Buffer scales_;

  // Of the patch.
  Rect cells_;
  Buffer turned_;
  Buffer set_aside_;
  Buffer old_codes_;
  bool unpacked_ = false;  // Into `old_codes_`.
  Buffer new_codes_;
  Buffer stored_cells_;
  std::vector<float> old_scales_;
  std::vector<float> new_scales_;
  std::vector<u32> peaks_;
  std::vector<u32> old_peaks_;
  std::vector<u32> outsiders_;
  std::vector<u8> treatments_;
};

}  // namespace unquant::encode
