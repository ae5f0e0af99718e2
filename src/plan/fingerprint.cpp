#include "plan/fingerprint.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/work_names.h"

namespace unquant {
namespace {

/// A word at a time through SplitMix64's finaliser. Nobody gains from a collision, and 64 bits rule
/// out a chance one. It must be the same on every machine, which `std::hash` is not.
class Hash {
 public:
  void add(u64 number) {
    state_ = (state_ ^ number) + 0x9E37'79B9'7F4A'7C15;
    state_ = (state_ ^ state_ >> 30) * 0xBF58'476D'1CE4'E5B9;
    state_ = (state_ ^ state_ >> 27) * 0x94D0'49BB'1331'11EB;
    state_ ^= state_ >> 31;
  }
  void add(std::string_view text) {
    add(text.size());
    for (size_t done = 0; done < text.size(); done += sizeof(u64)) {
      u64 word = 0;
      std::memcpy(&word, &text[done], std::min(sizeof word, text.size() - done));
      add(word);
    }
  }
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
  u64 value() const { return state_; }

 private:
  u64 state_ = 0;
};

void add_segment(Hash& hash, const Segment& segment) {
  for_each_field(segment.recipe, [&](const char* /*name*/, const auto& value) { hash.add(value); });
  for (const u64 number :
       {segment.first, segment.count, segment.offset, segment.run, segment.stride})
    hash.add(number);
}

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
      for (const Segment& segment : view.tensor->segments) add_segment(hash, segment);
    }
  }
  return fmt::format("{:0{}x}", hash.value(), fingerprint_digits);
}

}  // namespace unquant
