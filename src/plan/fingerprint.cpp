#include "plan/fingerprint.h"

#include "checkpoint/work_names.h"
#include "core/hash.h"

namespace unquant {
namespace {

class PlanHash : public Hash {
 public:
  using Hash::add;

  void add(const StoredTensor& tensor) {
    add(tensor.name);
    add(tensor.offset);
    add(tensor.file->size());
  }
  void add(const Input& file) {
    add(Path(file.path()).filename().string());
    add(file.size());
    add(static_cast<u64>(file.info().modified_ns));
  }
};

void add_segment(PlanHash& hash, const Segment& segment) {
  for_each_field(segment.recipe, [&](const char* /*name*/, const auto& value) { hash.add(value); });
  for (const u64 number :
       {segment.first, segment.count, segment.offset, segment.run, segment.stride})
    hash.add(number);
}

void add_shards(PlanHash& hash, const std::vector<Shard>& shards) {
  for (const Shard& shard : shards) {
    hash.add(*shard.file);
    for (const StoredTensor& tensor : shard.header.tensors) {
      hash.add(tensor.name);
      hash.add(dtype_name(tensor.dtype));
      for (const u64 dimension : tensor.shape) hash.add(dimension);
      hash.add(tensor.offset);
    }
  }
}

}  // namespace

std::string fingerprint(const Plan& plan, const Checkpoint& source) {
  PlanHash hash;
  hash.add(UNQUANT_VERSION);  // A later release may correct a result.
  for (const WeightSet& set : source.sets) {
    add_shards(hash, set.shards);
    add_shards(hash, set.borrowed_shards);
  }
  for (const PlannedFile& file : plan.files) {
    hash.add(file.name.string());
    hash.add(file.text);
    if (file.original) hash.add(*file.original);
    for (const View& view : file.tensors) {
      for (const Segment& segment : view.tensor->segments) add_segment(hash, segment);
    }
  }
  return fmt::format("{:0{}x}", hash.value(), fingerprint_digits);
}

}  // namespace unquant
