// Making the tensors of shards, on all workers.
//
// A weight gives two tensors, its codes and its scales, which lie far apart in the file. Where
// bytes may be written anywhere, one visit to a tile writes both. Where they must come in order,
// the weight is encoded once for each: holding the one until the other's turn would take memory
// without bound.
#pragma once

#include "commands/quantize/contents.h"
#include "commands/quantize/tile_encoder.h"
#include "output/shard_maker.h"

namespace unquant::encode {

class ShardEncoder final : public ShardMaker {
 public:
  ShardEncoder(const Contents& contents, const Checkpoint& reference, ScaleMode mode,
               const Resources& resources, Findings& findings);

  const Checkpoint& reference() const override { return reference_; }
  void add_settings(Hash& hash) const override;
  std::vector<const OutputTensor*> inputs_of(const View& view) const override;
  void make(std::span<const PlannedFile* const> shards, bool in_order, const Engine& engine,
            const Sink& put) override;

  /// For each of the contents' weights: nothing unless it is quantized, and this run has encoded
  /// it.
  std::span<const std::optional<Tally>> tallies() const { return tallies_; }

 private:
  struct Work;
  struct Job;
  struct Order;

  void start_workers(const Engine& engine);
  void make_in_turn(std::span<const PlannedFile* const> shards, bool in_order, const Sink& put);
  Work& work_on(size_t weight, Order& order) const;
  void list_jobs(const PlannedFile& shard, bool in_order, Order& order) const;

  /// Decides whatever needs a pass over whole weights. Returns how many values those have.
  u64 settle(Order& order);
  void survey(std::span<Work* const> works, Order& order);
  std::vector<float> fit_globals(size_t weight, std::span<const float> old_globals) const;

  void run(std::deque<Order>& orders, const Sink& put);
  void perform(Order& order, const Job& job, u64 task, TileEncoder& encoder, const Sink& put) const;
  void close(const Order& order);

  /// REF's global scales of a weight, and the largest magnitude that DENSE has under each.
  struct Peaks {
    std::vector<float> globals;
    std::vector<u32> bits;
  };

  const Contents& contents_;
  const Checkpoint& reference_;
  ScaleMode mode_;
  const Resources& resources_;
  Findings& findings_;
  Medium medium_ = Medium::memory;  // The farthest source's.
  u64 workers_ = 1;
  TileLimits limits_;
  std::deque<TileEncoder> encoders_;  // Only during `make`, since their decoders need its engine.
  std::vector<std::optional<Tally>> tallies_;
  std::unordered_map<std::string, std::vector<size_t>> siblings_;  // By parent module.
  std::map<size_t, Peaks> peaks_;
};

}  // namespace unquant::encode
