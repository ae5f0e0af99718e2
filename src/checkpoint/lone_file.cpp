#include "checkpoint/lone_file.h"

#include <algorithm>
#include <unordered_map>

#include "checkpoint/file_names.h"
#include "checkpoint/set_files.h"
#include "core/text.h"
#include "io/locator.h"

namespace unquant {
namespace {

/// The index that lists the file. One that ought to, but does not parse, is reported.
std::optional<Index> find_index(const Store& store, const Path& folder, const std::string& own_name,
                                Findings& findings) {
  const WeightsName own = parse_weights_name(own_name).value_or(WeightsName{});
  for (const std::string& name : store.list(folder)) {
    const auto parts = parse_weights_name(name);
    if (!parts || !parts->is_index || name.starts_with('.')) continue;
    Findings faults;
    std::optional<Index> index = read_index(store, tidy(folder / name), faults);
    const bool lists_it = index && std::ranges::count(index->shards, own_name) > 0;
    if (lists_it || (own.count > 0 && parts->stem == own.stem && parts->variant == own.variant)) {
      for (const Finding& fault : faults.all()) findings.add(fault);
    }
    if (lists_it) return index;
  }
  return std::nullopt;
}

/// By their position in the index. A neighbour's faults are not this file's: it is only left out,
/// and missed if a part is needed from it.
std::map<size_t, Shard> open_sound_neighbours(const Store& store, const Index& index,
                                              const Path& folder, const std::string& own_name) {
  std::vector<size_t> positions;
  std::vector<Path> paths;
  for (size_t i = 0; i < index.shards.size(); ++i) {
    Path path = tidy(folder / index.shards[i]);
    if (index.shards[i] == own_name || !store.is_file(path)) continue;
    positions.push_back(i);
    paths.push_back(std::move(path));
  }
  std::vector<ShardWithFaults> opened = open_shards_apart(store, paths, 1, Policy{});
  std::map<size_t, Shard> neighbours;
  for (size_t i = 0; i < opened.size(); ++i) {
    if (opened[i].is_sound) neighbours.emplace(positions[i], std::move(opened[i].shard));
  }
  return neighbours;
}

void gather_with_index(const Store& store, WeightSet& set, const Index& index, const Path& folder,
                       Findings& findings) {
  const std::string own_name = Path(set.shards.front().file->path()).filename().string();
  std::map<size_t, Shard> neighbours = open_sound_neighbours(store, index, folder, own_name);
  std::unordered_map<std::string_view, size_t> shard_of;
  for (const Index::Entry& entry : index.entries) shard_of.emplace(entry.tensor, entry.shard);
  const auto is_chosen = [&](const StoredTensor& tensor, size_t shard) {
    const auto listed = shard_of.find(tensor.name);
    return listed != shard_of.end() && listed->second == shard;
  };

  std::unordered_set<std::string_view> chosen_elsewhere;
  for (const auto& [number, shard] : neighbours) {
    for (const StoredTensor& tensor : shard.header.tensors) {
      if (is_chosen(tensor, number)) chosen_elsewhere.insert(tensor.name);
    }
  }
  std::erase_if(set.shards.front().header.tensors, [&](const StoredTensor& tensor) {
    if (!chosen_elsewhere.contains(tensor.name)) return false;
    findings.add(stale_copy_finding(tensor, index.shards[shard_of.at(tensor.name)]));
    return true;
  });
  set.extent = WeightSet::Extent::indexed_shard;
  gather_tensors(set, nullptr, folder, findings);
  for (auto& [number, shard] : neighbours) {
    borrow_tensors(set, std::move(shard), [&, here = number](const StoredTensor& tensor) {
      return is_chosen(tensor, here) || !chosen_elsewhere.contains(tensor.name);
    });
  }

  for (const Index::Entry& entry : index.entries) {
    if (set.find(entry.tensor)) continue;
    set.unavailable.insert(entry.tensor);
    if (index.shards[entry.shard] == own_name && set.shards.front().header.complete)
      findings.add(missing_tensor_finding(index, entry));
  }
}

}  // namespace

std::optional<Path> gather_lone_file(const Store& store, WeightSet& set, const Path& path,
                                     const Path& folder, Findings& findings) {
  set.shards.push_back(open_shard(store, path, findings));
  const std::optional<Index> index = find_index(store, folder, path.filename().string(), findings);
  if (!index) {
    gather_tensors(set, nullptr, folder, findings);
    return std::nullopt;
  }
  gather_with_index(store, set, *index, folder, findings);
  return index->path;
}

}  // namespace unquant
