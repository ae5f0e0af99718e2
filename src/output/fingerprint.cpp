#include "output/fingerprint.h"

#include <algorithm>

#include "base/build_id.h"
#include "base/hash.h"
#include "base/threads.h"
#include "checkpoint/file_names.h"
#include "container/assembly.h"

namespace unquant {
namespace {

class PlanHash : public Hash {
 public:
  using Hash::add;

  void add(const StoredTensor& tensor) {
    add(tensor.name);
    add(tensor.offset);
    add(tensor.file->size());
    add(static_cast<u64>(tensor.file->info().modified_ns));
  }
  void add(const Input& file) {
    add(Path(file.path()).filename().string());
    add(file.size());
    add(static_cast<u64>(file.info().modified_ns));
  }
};

void add_header(PlanHash& hash, const Shard& shard) {
  hash.add(*shard.file);
  for (const StoredTensor& tensor : shard.header.tensors) {
    hash.add(tensor.name);
    hash.add(dtype_name(tensor.dtype));
    for (const u64 dimension : tensor.shape) hash.add(dimension);
    hash.add(tensor.offset);
    for (const Piece& piece : tensor.assembly ? tensor.assembly->pieces() : std::span<Piece>()) {
      hash.add(piece.offset);
      for (const u64 stride : piece.strides) hash.add(stride);
    }
  }
}

/// Times prove little where Nix or an archive has set them all alike, so content is sampled too.
/// Two fine-tunes of one base may differ in only a tenth of their tensors, which so many samples
/// find. Each costs a seek or a round trip, so the total is bounded.
constexpr u64 most_samples_of_a_file = 64;
constexpr u64 least_samples_of_a_file = 4;
constexpr u64 most_samples = 1024;
constexpr u64 sample_bytes = 512;

struct Sample {
  const Input* file;
  u64 offset;
  u64 length;
};

void choose_samples(const Shard& shard, u64 count, std::vector<Sample>& samples) {
  const std::vector<StoredTensor>& tensors = shard.header.tensors;
  // The Hub's hash of the content already stands for the file's time.
  if (tensors.empty() || shard.file->hash_state() >= Input::HashState::unchecked) return;
  if (shard.file->medium() == Medium::web) count = least_samples_of_a_file;
  count = std::clamp<u64>(tensors.size(), least_samples_of_a_file, count);

  for (const size_t position : spread_sample(tensors.size(), count)) {
    const StoredTensor& tensor = tensors[position];
    const u64 length = std::min(sample_bytes, tensor.bytes);

    samples.push_back({tensor.file,
                       tensor.offset + hash_of_text(tensor.name) % (tensor.bytes - length + 1),
                       length});
  }
}

void add_sources(PlanHash& hash, std::span<const Shard* const> shards) {
  const u64 each = std::clamp(most_samples / std::max<u64>(shards.size(), 1),
                              least_samples_of_a_file, most_samples_of_a_file);
  std::vector<Sample> samples;
  Medium farthest = Medium::memory;
  for (const Shard* shard : shards) {
    add_header(hash, *shard);
    choose_samples(*shard, each, samples);
    farthest = std::max(farthest, shard->file->medium());
  }
  std::vector<std::string> contents(samples.size());
  for_each_in_parallel(samples.size(), farthest == Medium::memory ? 1 : far_readers, [&](u64 i) {
    contents[i] = samples[i].file->read_text(samples[i].offset, samples[i].length);
  });
  for (const std::string& content : contents) hash.add(content);
}

std::string digits_of(Hash& hash) {
  return fmt::format("{:0{}x}", hash.value(), fingerprint_digits);
}

}  // namespace

Fingerprint fingerprint(const Plan& plan) {
  PlanHash shards;
  shards.add(build_id());  // Another build may correct a result.
  std::vector<const Shard*> sources;
  for (const Checkpoint* input : plan.inputs)
    std::ranges::copy(input->shards(), std::back_inserter(sources));
  add_sources(shards, sources);

  PlanHash side_files;
  for (const PlannedFile& file : plan.files) {
    PlanHash& hash = file.role == FileRole::shard ? shards : side_files;
    hash.add(file.name.string());
    hash.add(file.text);
    hash.add(file.permissions);
    if (file.original) hash.add(*file.original);
    for (const View& view : file.tensors)
      for_each_field(view, [&](const char* /*name*/, const auto& value) { hash.add(value); });
  }
  return {digits_of(shards), digits_of(side_files)};
}

}  // namespace unquant
