#include "plan/fingerprint.h"

#include "checkpoint/work_names.h"
#include "plan/shard_maker.h"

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

void add_checkpoint(PlanHash& hash, const Checkpoint& checkpoint) {
  for (const WeightSet& set : checkpoint.sets) {
    add_shards(hash, set.shards);
    add_shards(hash, set.borrowed_shards);
  }
}

}  // namespace

std::string fingerprint(const Plan& plan, const Checkpoint& source) {
  PlanHash hash;
  hash.add(UNQUANT_VERSION);  // A later release may correct a result.
  add_checkpoint(hash, source);
  if (plan.maker) {
    add_checkpoint(hash, plan.maker->reference());
    plan.maker->add_settings(hash);
  }
  for (const PlannedFile& file : plan.files) {
    hash.add(file.name.string());
    hash.add(file.text);
    if (file.original) hash.add(*file.original);
    for_each_field(plan, file, [&](const char* /*name*/, const auto& value) { hash.add(value); });
  }
  return fmt::format("{:0{}x}", hash.value(), fingerprint_digits);
}

}  // namespace unquant
