// An accepted index never leads out of its folder, and survives being written again.
#include "container/index.h"

#include <algorithm>
#include <map>

#include "require.h"
#include "storage/files.h"

namespace unquant {
namespace {

std::map<std::string, std::string> weight_map(const Index& index) {
  std::map<std::string, std::string> map;
  for (const auto& entry : index.entries) {
    require(entry.shard < index.shards.size(), "each tensor has a shard");
    require(map.emplace(entry.tensor, index.shards[entry.shard]).second, "names are unique");
  }
  return map;
}

void check_index(std::string text) {
  Findings findings;
  const auto index = parse_index(std::move(text), "fuzz.json", findings);
  require(index.has_value() != findings.failed(), "a refusal, and only a refusal, is an error");
  if (!index) return;

  for (const std::string& shard : index->shards) {
    const Path path(shard);
    require(path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end(),
            "shards stay in the folder");
  }
  const auto again = parse_index(encode_index(*index, 0), "again.json", findings);
  require(again && weight_map(*again) == weight_map(*index), "the map survives rewriting");
}

}  // namespace
}  // namespace unquant

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  unquant::check_index(std::string(data, size));
  return 0;
}
