// How a command fills a plan's shards with tensors that no view of a source gives.
#pragma once

#include "base/hash.h"
#include "engine/engine.h"
#include "output/plan.h"

namespace unquant {

class ShardMaker {
 public:
  /// Takes bytes for an offset in one of the shards, from any thread, with what their sources
  /// needed a check relaxed for.
  using Sink = std::function<void(size_t shard, u64 offset, std::span<const u8> bytes,
                                  const Anomalies& seen)>;

  ShardMaker() = default;
  ShardMaker(const ShardMaker&) = delete;
  ShardMaker& operator=(const ShardMaker&) = delete;
  virtual ~ShardMaker() = default;

  /// What it reads besides the plan's source. That too is never replaced, and must not change.
  virtual const Checkpoint& reference() const = 0;

  /// Adds all that decides the bytes, apart from the tensors that they are made from.
  virtual void add_settings(Hash& hash) const = 0;

  /// The tensors that one of the plan's views is made from, besides its own.
  virtual std::vector<const OutputTensor*> inputs_of(const View& view) const = 0;

  /// Gives `put` every byte of the shards' tensors, once. With `in_order`, it makes one shard at a
  /// time, each thread's bytes come in the order of the file, and no thread waits for a later byte.
  virtual void make(std::span<const PlannedFile* const> shards, bool in_order, const Engine& engine,
                    const Sink& put) = 0;
};

/// Calls `visit(name, value)` for everything that decides the bytes of a file's tensors.
void for_each_field(const Plan& plan, const PlannedFile& file, const auto& visit) {
  for (const View& view : file.tensors) {
    for_each_field(*view.tensor, visit);
    if (!plan.maker) continue;
    for (const OutputTensor* input : plan.maker->inputs_of(view)) for_each_field(*input, visit);
  }
}

}  // namespace unquant
