#include "checkpoint/shard.h"

#include <algorithm>

#include "base/text.h"
#include "base/threads.h"
#include "container/training.h"

namespace unquant {
namespace {

constexpr u64 least_shards_per_reader = 2;  // One shard is not worth a thread.

Header read_shard_header(const Input& file, const OpenOptions& options, Findings& findings) {
  const Container& container = container_of(file);
  // Any other file goes to the checker of safetensors, whose message says what it really is.
  return container.read_header ? container.read_header(file, options, findings)
                               : read_header(file, findings);
}

}  // namespace

Shard open_shard(const Store& store, const Path& path, Findings& findings,
                 const OpenOptions& options) {
  check_interrupt();
  Shard shard{store.open(path, Store::Content::weights), {}};
  shard.header = read_shard_header(*shard.file, options, findings);
  return shard;
}

std::vector<ShardWithFaults> open_shards_apart(const Store& store, std::span<const Path> paths,
                                               const OpenOptions& options, const Policy& policy) {
  std::vector<ShardWithFaults> opened(paths.size());
  const u64 threads = std::min<u64>(options.threads, paths.size() / least_shards_per_reader);
  u64 readers = 1;
  for (size_t i = 0; i < paths.size(); ++i) {
    check_interrupt();
    opened[i].shard.file = store.open(paths[i], Store::Content::weights);
    if (readers < far_readers) readers = header_readers(*opened[i].shard.file, threads);
  }
  for_each_in_parallel(paths.size(), readers, [&](u64 i) {
    check_interrupt();
    Findings faults(policy);
    opened[i].shard.header = read_shard_header(*opened[i].shard.file, options, faults);
    opened[i].faults = faults.all();
    opened[i].is_sound = !faults.failed();
  });
  return opened;
}

std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths,
                               const OpenOptions& options, Findings& findings) {
  std::vector<Shard> shards;
  shards.reserve(paths.size());
  for (ShardWithFaults& opened : open_shards_apart(store, paths, options, findings.policy())) {
    for (Finding& fault : opened.faults) findings.add(std::move(fault));
    shards.push_back(std::move(opened.shard));
  }
  return shards;
}

namespace {

/// Fewer zeros than this at the end of a file are taken for values.
constexpr u64 least_tail = 4 * KiB;

/// Zeros that stay within one row, such as those of a padded bias, must be this many.
constexpr u64 least_tail_in_one_row = MiB;

/// The last few bytes of a row can be zero by chance, or be the high bytes of a small number.
constexpr u64 least_zeros_in_row = 16;

/// Downloads are written in blocks, whose sizes are multiples of this.
constexpr u64 block_bytes = 4 * KiB;

/// The offset after the last byte that is not zero, among the `least_tail` bytes before `end`.
std::optional<u64> end_of_values(const Shard& shard, u64 end) {
  const u64 begin = end - std::min(least_tail, end - shard.header.data_offset);
  const size_t last = shard.file->read_text(begin, end - begin).find_last_not_of('\0');
  return last == std::string::npos ? std::nullopt : std::optional(begin + last + 1);
}

/// Where the zeros that reach `end` begin. They may be gigabytes long, so it bisects.
u64 find_start_of_zeros(const Shard& shard, u64 end) {
  const u64 first = shard.header.data_offset;
  u64 zeros = end;  // What comes just before this offset is zero.
  std::optional<u64> values;
  for (u64 step = least_tail; !values; step *= 2) {
    if (zeros - first <= least_tail) return first;
    const u64 probe = std::max(zeros - std::min(step, zeros - first), first + least_tail);
    values = end_of_values(shard, probe);
    if (!values) zeros = probe;
  }
  while (zeros - *values > least_tail) {
    const u64 probe = *values + std::max((zeros - *values) / 2, least_tail);
    const auto found = end_of_values(shard, probe);
    (found ? *values : zeros) = found.value_or(probe);
  }
  return *values;
}

/// Whether the 64 floats before `cut` are all non-zero, so that even one zero there is suspect.
bool ends_a_run_of_floats(const StoredTensor& tensor, u64 cut, u64 rest) {
  const u64 width = dtype_width(tensor.dtype);
  const u64 length = 64 * width;
  const u64 whole = round_up(cut - tensor.offset, width);
  if (!is_dense_float(tensor.dtype) || rest < width || whole < length) return false;
  const std::string values = tensor.file->read_text(tensor.offset + whole - length, length);
  for (u64 at = 0; at < length; at += width) {
    if (values.find_first_not_of('\0', at) >= at + width) return false;
  }
  return true;
}

/// Whether the zeros begin at a block boundary, as a cut download's do. Real zeros rarely do so,
/// unless the writer aligned its data. The last value may end in a few zero bytes.
bool begins_with_a_block(const Header& header, u64 cut) {
  return header.data_offset % block_bytes != 0 && round_up(cut, block_bytes) - cut < sizeof(u64);
}

/// Whether the zeros from `cut` to `end` stand where the tensor would have values.
bool interrupts_a_row(const StoredTensor& tensor, u64 cut, u64 end) {
  if (tensor.dtype == DType::BOOL || tensor.dtype == DType::I64) return false;  // Masks and ids.
  // The axes of a convolution's kernel are too short to be rows.
  u64 row = tensor.bytes;
  for (size_t axis = 0; axis + 1 < tensor.rank(); ++axis) {
    if (axis > 0 && row / tensor.shape[axis] < 4 * least_zeros_in_row) break;
    row /= tensor.shape[axis];
  }
  if (row == 0) return false;
  const u64 rest = row - (cut - tensor.offset) % row;
  if (rest == row) return false;
  if (end - cut - rest < least_tail && end - cut < least_tail_in_one_row) return false;

  if (rest < least_zeros_in_row) return ends_a_run_of_floats(tensor, cut, rest);

  // Padded columns and sparse matrices have zeros in the row above too.
  const u64 before = cut - tensor.offset;
  const u64 length = std::min({rest, before, u64{256}});
  const std::string above = tensor.file->read_text(cut - (before > row ? row : length), length);
  return 8 * (length - std::ranges::count(above, '\0')) >= length;
}

std::optional<Finding> find_cut(const Shard& shard) {
  const Header& header = shard.header;
  if (!header.complete || header.tensors.empty() || header.data_offset == 0) return std::nullopt;
  const u64 end = header.tensors.back().offset + header.tensors.back().bytes;
  if (end - header.data_offset <= least_tail || end_of_values(shard, end)) return std::nullopt;

  const u64 cut = find_start_of_zeros(shard, end);
  const auto tensor = std::ranges::find_if(header.tensors, [&](const StoredTensor& each) {
    return each.offset < cut && cut <= each.offset + each.bytes;
  });
  if (tensor == header.tensors.end() ||
      !(begins_with_a_block(header, cut) || interrupts_a_row(*tensor, cut, end)))
    return std::nullopt;
  return make_finding(Code::zero_tail, {shard.file->path()},
                      "its last {} are zeros that begin abruptly in {}, as in a "
                      "download that was cut off; download it again",
                      human_bytes(end - cut), quote(tensor->name));
}

}  // namespace

void check_for_cut_downloads(std::span<const Shard> shards, Findings& findings) {
  const bool any_far =
      std::ranges::any_of(shards, [](const Shard& shard) { return is_far(shard.file->medium()); });
  std::vector<std::optional<Finding>> cuts(shards.size());
  for_each_in_parallel(shards.size(), any_far ? far_readers : 1,
                       [&](u64 i) { cuts[i] = find_cut(shards[i]); });
  for (const std::optional<Finding>& cut : cuts) {
    if (cut) findings.add(*cut);
  }
}

}  // namespace unquant
