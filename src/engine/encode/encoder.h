// What one worker does to a strip of a weight: surveying it, encoding it, or sampling it.
#pragma once

#include <mutex>

#include "engine/encode/block_encoder.h"
#include "engine/encode/gatherer.h"
#include "engine/encode/scales.h"
#include "engine/encode/tiling.h"

namespace unquant::encode {

/// What a pass over a whole weight finds out. Any thread may add to it, under the mutex.
struct Survey {
  std::mutex mutex;
  std::vector<u32> peaks;  ///< For each group, if groups span pieces,
  std::vector<u32> old_peaks;
  std::vector<u32> outsiders;
  std::vector<u32> global_peaks;  ///< and for each global scale, if those may move.
};

/// What is decided for a whole weight before its strips are encoded. Each part may be empty.
struct Settled {
  std::vector<float> old_globals;
  std::vector<float> new_globals;

  // Of groups that span pieces: the scales' bytes, before and after, and each one's treatment.
  std::vector<u8> old_scales;
  std::vector<u8> new_scales;
  std::vector<u8> treatments;
  u64 refitted = 0;

  /// Reads the old global scales, and the scales of groups that span pieces.
  void read_old_scales(const Encoding& weight, const Tiling& tiling, const Batch* batch);
  float old_global(u64 index) const;

  /// Not for a survey, since another survey of the weight may have ended and be setting these.
  GlobalScales global_scales(u64 index) const;
};

/// A strip, with all that is needed to read it.
struct Visit {
  const Encoding& weight;
  const Tiling& tiling;
  const Settled& settled;
  Strip strip;
  Reader& reader;
  const Batch* values;     ///< The batch of its new values,
  const Batch* reference;  ///< and that of its old codes and scales.
  bool is_sample = false;

  Area area() const {
    return {strip.piece.matrix, weight.recipe().transposed ? strip.rect.transposed() : strip.rect,
            is_sample};
  }
};

/// The stored bytes of a piece. They begin as the reference's, and encoding writes over them.
struct PieceBytes {
  Buffer codes;
  Buffer scales;
  const u8* old_codes = nullptr;  ///< In `codes`, or where the reference has them.
};

class Encoder {
 public:
  explicit Encoder(const Policy& policy);

  /// Reads the reference's bytes of the strip's piece. If the strip is the whole piece, its old
  /// codes may stay in their batch, or in this encoder until its next `load`.
  void load(const Visit& visit, PieceBytes& bytes);

  /// `bytes` are looked at only if `survey` has room for old peaks, and the mode needs those.
  void survey(const Visit& visit, PieceBytes& bytes, Survey& survey);
  /// For a weight that is dense in the reference too.
  Tally encode(const Visit& visit, PieceBytes& bytes);
  /// For a quantized weight. It writes nothing.
  UpdateSample sample(const Visit& visit, PieceBytes& bytes);

  /// For a weight that has no reference: what `encode` would make of each value.
  std::vector<Rounded> preview(const Visit& visit, PieceBytes& bytes);

  /// How many scales of zero it has met since this was last asked.
  u64 take_zero_scales() { return std::exchange(gatherer_.zero_scales, 0); }

  PieceBytes spare;  ///< For its worker to use again and again.

 private:
  /// Calls `action(rect, values)` for each tile of the strip.
  void for_each_tile(const Visit& visit, PieceBytes& bytes, const auto& action);

  const Encoding& weight() const { return visit_->weight; }
  const Piece& piece() const { return visit_->strip.piece; }
  bool groups_span_pieces() const { return visit_->tiling.groups_span_pieces(); }

  /// Where a tile starts among the piece's bytes of codes.
  u64 offset_of(const Rect& rect) const;
  /// Its old codes stay packed.
  Tile load_tile(const Rect& rect, Rows<const u8> values);
  /// The loaded tile with a code to a byte, as most kernels take it.
  Tile with_byte_codes(Tile tile);

  /// Calls `action(place, index, count)` for runs of the tile's scales, which lie at byte `place`
  /// of their tensor.
  void for_each_cell_run(const auto& action) const;

  Surveys survey_tile(const Tile& tile);
  bool has_shrunk_group(const Tile& tile);
  Tally encode_tile(const Rect& rect, Rows<const u8> values);
  Tally encode_blocks(const Rect& rect, Rows<const u8> values);
  /// Chooses and stores the scales of a tile that has no reference.
  Tile with_new_scales(const Rect& rect, Rows<const u8> values);
  Tally round_tile(const Rect& rect, Rows<const u8> values);
  bool try_short_scales(Tile& tile, const Rect& rect);
  void check(const Outcome& outcome) const;
  /// Returns how many groups it has refitted.
  u64 choose_new_scales(const Tile& tile);
  void put_scales();
  Outcome encode_codes(const Tile& tile, const float* scales, Rows<u8> codes);
  Outcome encode_with_old_scales(const Tile& tile, Rows<u8> codes);
  Outcome encode_with_new_scales(const Tile& tile, Rows<u8> codes);

  const Kernels& kernels_;
  const Policy& policy_;
  Gatherer gatherer_;
  BlockEncoder blocks_;
  RangeReader reference_;
  bool expect_refits_ = false;

  // Of the strip.
  const Visit* visit_ = nullptr;
  PieceBytes* bytes_ = nullptr;
  GlobalScales global_;
  Buffer old_piece_;

  // Of the tile.
  Rect cells_;
  Buffer transposed_;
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
