#include "plan/fingerprint.h"

#include "checkpoint/work_names.h"

namespace unquant {
namespace {

/// FNV-1a. Nobody gains from a collision, and 64 bits rule out a chance one.
class Hash {
 public:
  void add(u64 number) {
    for (int byte = 0; byte < 8; ++byte) mix(static_cast<u8>(number >> 8 * byte));
  }
  void add(std::string_view text) {
    add(text.size());
    for (const char c : text) mix(static_cast<u8>(c));
  }
  void add(const Input& file) {
    add(Path(file.path()).filename().string());
    add(file.size());
    add(static_cast<u64>(file.info().modified_ns));
  }
  u64 value() const { return state_; }

 private:
  void mix(u8 byte) { state_ = (state_ ^ byte) * 0x100'0000'01B3; }
  u64 state_ = 0xCBF2'9CE4'8422'2325;
};

void add_shards(Hash& hash, const std::vector<Shard>& shards) {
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
  Hash hash;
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
      const Recipe& recipe = view.tensor->recipe;
      hash.add(recipe.format);
      hash.add(u64{recipe.transposed});
      for (const StoredTensor* part : recipe.parts) {
        hash.add(part->name);
        hash.add(part->offset);
        hash.add(part->file->size());
      }
    }
  }
  return fmt::format("{:0{}x}", hash.value(), fingerprint_digits);
}

}  // namespace unquant
