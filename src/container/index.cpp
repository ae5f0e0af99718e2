#include "container/index.h"

#include <algorithm>
#include <unordered_map>

#include "base/json_document.h"
#include "base/json_writer.h"
#include "base/text.h"
#include "container/container.h"

namespace unquant {
namespace {

std::optional<Index> parse_or_throw(std::string text, const std::string& path, Findings& findings) {
  using simdjson::SUCCESS;
  const JsonDocument document(std::move(text), JsonSyntax::python, path, Code::bad_index);
  size_t faults = document.check_unique_keys(findings) ? 0 : 1;
  simdjson::dom::object weight_map;
  if (document.root()["weight_map"].get(weight_map) != SUCCESS) {
    fail(Code::bad_index, {path}, "there is no 'weight_map' object, so this is not a shard index");
  }

  Index index;
  index.path = path;
  const auto metadata = document.root()["metadata"];
  index.has_metadata = metadata.is_object();
  double number = 0;
  if (metadata["total_size"].get(number) == SUCCESS) index.total_size = number;
  if (metadata["total_parameters"].get(number) == SUCCESS) index.total_parameters = number;

  std::unordered_map<std::string_view, size_t> by_spelling;
  std::unordered_map<std::string, size_t> by_path;
  index.entries.reserve(weight_map.size());
  for (const auto member : weight_map) {
    if (faults >= most_faults_in_a_file) break;
    std::string_view shard;
    if (member.value.get(shard) != SUCCESS) {
      findings.add(Code::bad_index, {path, std::string(member.key)},
                   "the shard of tensor {} is not a file name", quote(member.key));
      ++faults;
      continue;
    }
    const auto [known, is_new] = by_spelling.try_emplace(shard);
    if (is_new) {
      if (!stays_inside(shard)) {
        findings.add(Code::unsafe_path, {path}, "the shard path {} leaves the checkpoint's folder",
                     quote(shard));
        ++faults;
      }
      const auto [normal, added] =
          by_path.try_emplace(Path(shard).lexically_normal().string(), index.shards.size());
      if (added) index.shards.push_back(normal->first);
      known->second = normal->second;
    }
    index.entries.push_back({std::string(member.key), known->second});
  }
  if (faults > 0) return std::nullopt;
  return index;
}

}  // namespace

std::optional<Index> parse_index(std::string text, const std::string& path, Findings& findings) {
  return reporting_errors(findings,
                          [&] { return parse_or_throw(std::move(text), path, findings); });
}

std::string encode_index(const Index& index, u64 total_size) {
  std::vector<const Index::Entry*> sorted;
  sorted.reserve(index.entries.size());
  for (const auto& entry : index.entries) sorted.push_back(&entry);
  std::ranges::sort(sorted, {}, &Index::Entry::tensor);

  JsonWriter json(JsonWriter::Style::indented);
  json.object([&] {
    json.key("metadata").object([&] { json.field("total_size", total_size); });
    json.key("weight_map").object([&] {
      for (const auto* entry : sorted) json.field(entry->tensor, index.shards[entry->shard]);
    });
  });
  return json.take() + "\n";
}

}  // namespace unquant
