#include "formats/descriptors.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "base/threads.h"
#include "kernels/floats.h"
#include "tensor/grids.h"

namespace unquant {
namespace {

struct WantedRange {
  const Input* file;
  u64 offset;
  u64 length;
};

/// The wanted ranges in `files`, ordered by file and offset as the tensors are.
std::vector<WantedRange> find_wanted(const WeightSet& weights, const std::set<const Input*>& files,
                                     const BytesWanted& bytes_wanted, TensorEnd end) {
  std::vector<WantedRange> wanted;
  for (const StoredTensor* tensor : weights.tensors) {
    if (!files.contains(tensor->file)) continue;
    const u64 length = std::min(bytes_wanted(*tensor), tensor->bytes);
    const u64 skipped = end == TensorEnd::last ? tensor->bytes - length : 0;
    if (length > 0) wanted.push_back({tensor->file, tensor->offset + skipped, length});
  }
  return wanted;
}

std::vector<WantedRange> merge_neighbours(std::span<const WantedRange> wanted, u64 widest_gap) {
  std::vector<WantedRange> merged;
  for (const WantedRange& next : wanted) {
    WantedRange* last = merged.empty() ? nullptr : &merged.back();
    if (last && last->file == next.file && next.offset >= last->offset + last->length &&
        next.offset - (last->offset + last->length) <= widest_gap) {
      last->length = next.offset + next.length - last->offset;
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

}  // namespace

void prefetch(const WeightSet& weights, const BytesWanted& bytes_wanted, TensorEnd end) {
  std::set<const Input*> far_files;
  u64 far_bytes = 0;
  for (const auto* shards : {&weights.shards, &weights.borrowed_shards}) {
    for (const Shard& shard : *shards) {
      if (!is_far(shard.file->medium())) continue;
      far_files.insert(shard.file.get());
      far_bytes += shard.file->size();
    }
  }
  if (far_files.empty()) return;
  const std::vector<WantedRange> wanted = find_wanted(weights, far_files, bytes_wanted, end);
  if (wanted.empty()) return;

  // Reading across a gap saves a request but wastes its bytes, so all gaps together stay within 1%
  // of the files and 32 MiB.
  const u64 widest_gap = std::min(64 * KiB, std::min(far_bytes / 100, 32 * MiB) / wanted.size());
  const std::vector<WantedRange> ranges = merge_neighbours(wanted, widest_gap);
  for_each_in_parallel(ranges.size(), far_readers,
                       [&](u64 i) { ranges[i].file->keep(ranges[i].offset, ranges[i].length); });
}

std::vector<i64> read_integers(const StoredTensor& tensor) {
  std::vector<u8> bytes(tensor.bytes);
  tensor.file->read(tensor.offset, bytes);
  std::vector<i64> values(tensor.elements());
  for (u64 i = 0; i < values.size(); ++i) values[i] = integer_at(tensor.dtype, bytes.data(), i);
  return values;
}

Json read_json(const StoredTensor& tensor) {
  if (tensor.bytes > MiB) {
    fail(Code::bad_layout, tensor.location(), "{} is too large for a description",
         quote(tensor.name));
  }
  std::string text = tensor.file->read_text(tensor.offset, tensor.bytes);
  text.erase(text.find_last_not_of('\0') + 1);
  try {
    return Json::parse(std::move(text), tensor.file->path());
  } catch (const Error& error) {
    fail(Code::bad_layout, tensor.location(), "{} should describe its weight, but holds {}",
         quote(tensor.name), error.what());
  }
}

bool all_pieces(const StoredTensor& tensor, const std::function<bool(std::span<const u8>)>& test) {
  constexpr u64 later_size = 512 * first_piece_bytes;
  std::vector<u8> piece;
  for (u64 done = 0; done < tensor.bytes; done += piece.size()) {
    piece.resize(std::min(done == 0 ? first_piece_bytes : later_size, tensor.bytes - done));
    tensor.file->read(tensor.offset + done, piece);
    if (!test(piece)) return false;
  }
  return true;
}

std::optional<float> find_value(const StoredTensor& tensor, bool (*test)(float)) {
  std::optional<float> first;
  std::vector<float> values;
  all_pieces(tensor, [&](std::span<const u8> piece) {
    values.resize(piece.size() / dtype_width(tensor.dtype));
    widen(tensor.dtype, piece.data(), values);
    if (const auto found = std::ranges::find_if(values, test); found != values.end())
      first = *found;
    return !first;
  });
  return first;
}

bool all_zero(DType dtype, std::span<const u8> bytes) {
  // The mask leaves out the sign bit of each float, so that -0 counts as zero.
  const u64 bits = dtype_bits(dtype);
  u64 mask = UINT64_MAX;
  for (u64 sign = bits - 1; is_dense_float(dtype) && sign < 64; sign += bits)
    mask ^= u64{1} << sign;

  const size_t whole = round_down(bytes.size(), 8);
  for (size_t i = 0; i < whole; i += 8) {
    if (load_unaligned<u64>(&bytes[i]) & mask) return false;
  }
  u64 rest = 0;
  if (whole < bytes.size()) std::memcpy(&rest, &bytes[whole], bytes.size() - whole);
  return (rest & mask) == 0;
}

bool all_zero(const StoredTensor& tensor) {
  return all_pieces(tensor,
                    [&](std::span<const u8> piece) { return all_zero(tensor.dtype, piece); });
}

}  // namespace unquant
