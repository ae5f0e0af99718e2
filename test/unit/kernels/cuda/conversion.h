// Whole conversions, for comparing devices.
#pragma once

#include <map>

#include "commands/convert.h"
#include "commands/diff.h"
#include "output/delivery.h"

namespace unquant::test {

struct Outcome {
  std::string device;
  cuda::ChunkCounts chunks;
  std::vector<Code> findings;
  std::map<std::string, size_t> file_hashes;
};

/// A temporary folder with a small checkpoint of block FP8 and transposed MXFP4.
class Conversions {
 public:
  /// With `nan`, one code is a NaN, which hands its chunk back to the CPU. The FP8
  /// matrices have `times` their usual rows.
  explicit Conversions(bool nan = false, u64 times = 1);
  Conversions(const Conversions&) = delete;
  Conversions& operator=(const Conversions&) = delete;
  ~Conversions();

  /// Converts it afresh into several shards, or throws `Error`.
  Outcome run(const Resources& resources) const { return run(folder_ / "source", resources); }
  Outcome run(const Path& source, const Resources& resources) const;

  /// Quantizes it afresh, with itself as the reference.
  Outcome quantize(const Resources& resources) const;

  /// Merges a LoRA into its block FP8, and writes that as NVFP4.
  Outcome merge_and_quantize(const Resources& resources) const;

  /// Scans its values as `validate --deep` does. The outcome has no files.
  Outcome validate(const Resources& resources) const;

  /// Compares it with the last conversion.
  DiffReport diff(const Resources& resources) const;

  Path destination() const { return folder_ / "out"; }

  IoMethod io = IoMethod::automatic;
  u64 max_shard_bytes = 500'000;

 private:
  void prepare(ConvertOptions& options, const Path& source, const Resources& resources) const;
  Outcome outcome_of(const DeliveryReport& report, const Findings& findings) const;

  Path folder_;
};

}  // namespace unquant::test
