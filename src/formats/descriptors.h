// Reading the small tensors that recognition must look into, and fetching many of them at once.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/json.h"
#include "checkpoint/weight_set.h"
#include "container/safetensors.h"

namespace unquant {

// Recognition and some checks look into thousands of small tensors, one after another. Where each
// read costs a round trip, they are fetched beforehand, many at a time.

enum class TensorEnd : u8 { first, last };

/// How much of one end of a tensor will be read, if any. It may be more than the tensor has.
using BytesWanted = std::function<u64(const StoredTensor&)>;

/// Fetches the wanted bytes of each tensor ahead of use. Does nothing for low-latency storage.
void prefetch(const WeightSet& weights, const BytesWanted& bytes_wanted,
              TensorEnd end = TensorEnd::first);

/// Reads a whole tensor of integers. The caller must have checked its shape.
std::vector<i64> read_integers(const StoredTensor& tensor);

/// Parses a U8 tensor that holds JSON text.
Json read_json(const StoredTensor& tensor);

/// Multiples of 24 bytes hold whole elements of any type, and whole runs of 3-bit fields.
inline constexpr u64 first_piece_bytes = u64{24} * 32;

/// Whether `test` holds for every piece of a tensor's bytes. It reads little if it fails early.
bool all_pieces(const StoredTensor& tensor, const std::function<bool(std::span<const u8>)>& test);

/// The first value of a tensor of floats that `test` accepts. It reads no further.
std::optional<float> find_value(const StoredTensor& tensor, bool (*test)(float));

inline bool all_ones(const StoredTensor& tensor) {
  return !find_value(tensor, [](float value) { return value != 1; });
}

/// Whether every element is zero, of either sign.
bool all_zero(DType dtype, std::span<const u8> bytes);
bool all_zero(const StoredTensor& tensor);

}  // namespace unquant
