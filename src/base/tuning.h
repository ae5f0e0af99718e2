// The sizes and counts that decide how fast a run is. None of them changes an output byte.
// docs/performance.md says what bounds each kind of job.
#pragma once

#include "base/integers.h"

namespace unquant {

// Memory.

/// This lets each of two workers hold a whole 14336 by 4096 matrix of 4-bit codes, 30.6 MB, and so
/// read the transposed weights of an 8B model once.
inline constexpr u64 default_memory_per_thread = 32 * MiB;

/// What the default grows by for a far source: 16 connections, each with four ranges in hand.
inline constexpr u64 far_memory = 256 * MiB;

/// What the default grows by for each encoder, at most. One expert of gpt-oss takes 12 MB. Far
/// storage has more, because each further pass over a matrix is another download: Llama 4's experts
/// take 56 MB.
inline constexpr u64 most_encoder_bytes = 16 * MiB;
inline constexpr u64 most_far_encoder_bytes = 64 * MiB;

/// Smaller inputs stay in the page cache for the next command. Larger ones would only evict others.
inline constexpr u64 cached_input_bytes = 4 * GiB;

// Computing.

/// Decoded output of this size is written while it is still in the second-level cache.
inline constexpr u64 cpu_chunk_bytes = 256 * KiB;

/// The values that an encoder reads at a time. Copying them out of the page cache makes whole
/// runs 5 to 25% quicker than mapping them does, and an eighth as many is up to 20% slower.
inline constexpr u64 ideal_strip_units = MiB;

/// The values of one call of an encoding kernel. With their old and new codes, they stay in the
/// second-level cache.
inline constexpr u64 ideal_tile_units = 32 * KiB;

/// From this size on, a job gets no more workers than there are CPUs. With 64 on two cores, one of
/// 1.3 GB took 1.5 to 1.7 times as long as with two.
inline constexpr u64 least_crowded_bytes = 128 * MiB;

// Reading.

/// Reads that are under way at once, to hide the round trips to far storage.
inline constexpr u64 far_readers = 16;

/// The size of one read from a disk or from far storage.
inline constexpr u64 large_read_bytes = 4 * MiB;

// Writing.

/// Files that are written at once. It bounds the open files, and the work that a crash loses.
inline constexpr u64 most_lanes = 16;

/// The size of a direct write, and how many are under way, so that a disk never waits for the next.
inline constexpr u64 direct_block_bytes = 2 * MiB;
inline constexpr u64 direct_writers = 4;

/// Below this mean size of a tensor, the writes would cost more than gathering their bytes.
inline constexpr u64 small_tensor_bytes = 64 * KiB;

}  // namespace unquant
