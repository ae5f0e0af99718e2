#include "checkpoint/set_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "base/text.h"
#include "checkpoint/file_names.h"
#include "storage/files.h"

namespace unquant {
namespace {

WeightsName parsed(std::string_view name) {
  return parse_any_weights_name(name).value_or(WeightsName{});
}

/// By stem, then by number, so that shard 10 follows shard 9 however they are padded.
void sort_shards(std::vector<std::string>& names) {
  std::ranges::sort(names, {}, [](const std::string& name) {
    const WeightsName parts = parsed(name);
    return std::tuple(parts.stem, parts.number, name);
  });
}

bool is_adapter(std::string_view name) { return parsed(name).stem == "adapter_model"; }

/// A stem without its digits, which is what the files of one checkpoint have in common.
std::string series_of(std::string_view name) {
  std::string stem = parsed(name).stem;
  std::erase_if(stem, [](char c) { return c >= '0' && c <= '9'; });
  return stem.erase(stem.find_last_not_of("-_.") + 1);
}

bool is_consolidated(std::string_view name) { return name.starts_with("consolidated"); }

/// The shards and indexes of one variant, and the set that a loader would make of them.
struct Variant {
  std::vector<std::string> shards;
  std::vector<std::string> indexes;
  std::optional<SetFiles> main;
  std::optional<Index> stray_index;  ///< An index of shards that `is_outranked` excludes.
  std::vector<SetFiles> accessories;
};

std::string name_of(const SetFiles& set) {
  return set.index ? Path(set.index->path).filename().string() : set.shards.front();
}

class Sorter {
 public:
  Sorter(const Store& store, const Path& folder, std::span<const std::string> names,
         Findings& findings)
      : store_(store), folder_(folder), findings_(findings) {
    consolidated_is_a_copy_ =
        store.is_file(folder / "config.json") ||
        std::ranges::any_of(names, [](const std::string& name) {
          return !is_consolidated(name) &&
                 (parsed(name).is_index || parsed(name).count > 0 || series_of(name) == "model");
        });
    for (const std::string& name : names) {
      const WeightsName parts = parsed(name);
      Variant& variant = variants_[parts.variant];
      (parts.is_index ? variant.indexes : variant.shards).push_back(name);
      // Training state is never the checkpoint, even where there is nothing else.
      if (!parts.is_index) best_rank_ = std::min(best_rank_.value_or(2), kind_rank(name));
    }
  }

  std::vector<SetFiles> run() {
    bool indexed = false;
    for (auto& [name, variant] : variants_) {
      sort_shards(variant.shards);
      choose_index(variant);
      indexed |= variant.main.has_value();
    }
    // Beside a file that loaders look for, and in a pipeline's root, no other name is the model's.
    bool only_standard = indexed || store_.is_file(folder_ / "model_index.json") ||
                         store_.is_file(folder_ / "modular_model_index.json");
    for (const auto& [name, variant] : variants_) {
      only_standard |= !findings_.policy().allowed.contains(Code::mixed_stems) &&
                       std::ranges::any_of(variant.shards, [&](const std::string& shard) {
                         return !is_outranked(shard) && is_standard_stem(series_of(shard));
                       });
    }

    std::string first_set;
    for (auto& [name, variant] : variants_) {
      if (!variant.main) variant.main = unindexed_set(variant.shards, only_standard);
      if (!variant.main) continue;
      variant.main->variant = name;
      if (first_set.empty()) first_set = name_of(*variant.main);
      const std::string& stem = variant.main->stem;
      series_of_model_.insert(is_standard_stem(stem) ? stem : "model");
      for (const std::string& shard : variant.main->shards)
        series_of_model_.insert(series_of(shard));
    }

    std::vector<SetFiles> sets;
    std::vector<SetFiles> others;
    for (auto& [name, variant] : variants_) {
      std::vector<std::string> rest = unused_shards(variant);
      if (name.empty()) take_accessories(rest, variant.accessories);
      std::ranges::move(variant.accessories, std::back_inserter(others));
      std::ranges::move(strays_of(variant, std::move(rest), first_set), std::back_inserter(others));
      if (variant.main) sets.push_back(std::move(*variant.main));
    }
    std::ranges::move(others, std::back_inserter(sets));
    return sets;
  }

 private:
  std::string path(const std::string& name) const { return tidy(folder_ / name).string(); }

  /// Where a folder holds several kinds of weights, those of the lowest rank are the checkpoint:
  /// `consolidated` files are a second copy of the model, and the others are no part of it.
  int kind_rank(std::string_view name) const {
    if (is_training_state(name)) return 3;
    if (is_adapter(name)) return 2;
    return is_consolidated(name) && consolidated_is_a_copy_ ? 1 : 0;
  }

  bool is_outranked(const std::string& name) const {
    return best_rank_ && kind_rank(name) > *best_rank_;
  }

  void choose_index(Variant& variant) {
    const auto rank = [&](const std::string& name) {
      return std::pair(kind_rank(name), !is_standard_stem(parsed(name).stem));
    };
    const auto present = [&](const std::string& shard) { return store_.is_file(folder_ / shard); };
    std::ranges::stable_sort(variant.indexes, {}, rank);
    for (const std::string& name : variant.indexes) {
      std::optional<Index> index = read_index(store_, path(name), findings_);
      if (!index) continue;
      if (best_rank_ && std::ranges::none_of(index->shards, present)) {
        findings_.add(Code::stale_index, {path(name)},
                      "none of the shards that it lists is here, so it is ignored; other loaders "
                      "follow it and fail, so remove it");
      } else if (is_outranked(name) || (kind_rank(name) > 0 && variant.main)) {
        variant.stray_index = std::move(index);
      } else if (!variant.main) {
        variant.main = files_of_index(store_, std::move(*index), folder_, findings_);
      } else if (rank(name) == rank(name_of(*variant.main))) {
        findings_.add(Code::ambiguous_set, {path(name)},
                      "{} describes another set of shards; pass one of the two by name",
                      name_of(*variant.main));
      } else {
        variant.accessories.push_back(
            files_of_index(store_, std::move(*index), folder_, findings_));
        variant.accessories.back().accessory = true;
      }
    }
  }

  std::optional<SetFiles> unindexed_set(std::vector<std::string> shards, bool only_standard) {
    std::erase_if(shards, [&](const std::string& name) {
      return is_outranked(name) || (only_standard && !is_standard_stem(series_of(name)));
    });
    if (shards.empty()) return std::nullopt;
    std::set<std::string> all_series;
    for (const std::string& name : shards) all_series.insert(series_of(name));
    if (only_standard && all_series.contains("model")) {
      all_series = {"model"};
      std::erase_if(shards, [](const std::string& name) { return series_of(name) != "model"; });
    }

    SetFiles set;
    set.shards = std::move(shards);
    if (all_series.size() == 1) {
      const std::string& series = *all_series.begin();
      set.stem = is_standard_stem(series) ? series : parsed(set.shards.front()).stem;
    } else {
      findings_.add(Code::mixed_stems, {folder_.string()},
                    "no index or standard name says which of {} is the model; pass one by name, or "
                    "--allow mixed-stems if together they are one checkpoint",
                    first_few(set.shards));
    }
    set.complete = check_numbering(set.shards);
    return set;
  }

  static std::vector<std::string> unused_shards(const Variant& variant) {
    std::set<std::string> used;
    if (variant.main) used.insert(variant.main->shards.begin(), variant.main->shards.end());
    for (const SetFiles& set : variant.accessories)
      used.insert(set.shards.begin(), set.shards.end());
    std::vector<std::string> names = variant.shards;
    std::erase_if(names, [&](const std::string& name) { return used.contains(name); });
    return names;
  }

  /// Adds a set for each unnumbered file of `names`, and one for each run of numbered shards.
  static void add_runs(std::span<const std::string> names, std::vector<SetFiles>& sets) {
    std::map<std::pair<std::string, u64>, size_t> runs;
    for (const std::string& name : names) {
      const WeightsName parts = parsed(name);
      const auto [place, is_new] =
          runs.emplace(std::pair(parts.count > 0 ? parts.stem : name, parts.count), sets.size());
      if (is_new) sets.emplace_back().stem = parts.stem;
      sets[place->second].shards.push_back(name);
    }
  }

  /// Moves other models' files from `names` to `accessories`. Files named like the model's own
  /// stay, since they are left over from an earlier save of it.
  void take_accessories(std::vector<std::string>& names, std::vector<SetFiles>& accessories) {
    const auto taken =
        std::stable_partition(names.begin(), names.end(), [&](const std::string& name) {
          return is_outranked(name) || kind_rank(name) > 0 ||
                 series_of_model_.contains(series_of(name));
        });
    const size_t first = accessories.size();
    add_runs({taken, names.end()}, accessories);
    names.erase(taken, names.end());
    for (SetFiles& set : std::span(accessories).subspan(first)) {
      set.accessory = true;
      set.complete = check_numbering(set.shards);
    }
  }

  std::vector<SetFiles> strays_of(Variant& variant, std::vector<std::string> names,
                                  const std::string& first_set) {
    const SetFiles* main = variant.main ? &*variant.main : nullptr;
    for (const std::string& name : names) {
      if (main && main->index && name == shard_name(main->stem, main->variant, 1, 1)) {
        findings_.add(Code::ambiguous_set, {path(name)},
                      "both {} and {} claim to be the model, and loaders disagree on which; pass "
                      "one of the two by name, or remove the other",
                      name, name_of(*main));
      } else if (is_adapter(name) && store_.is_file(folder_ / adapter_config_name)) {
        continue;  // It comes along with its config, as a side file.
      } else {
        const std::string checkpoint = main ? name_of(*main) : first_set;
        findings_.add(
            Code::stray_file, {path(name)},
            "not part of the checkpoint{}, so not converted or copied; pass it by name to use it",
            checkpoint.empty() ? "" : fmt::format(" ({})", checkpoint));
      }
    }
    if (!findings_.policy().validating()) return {};

    std::vector<SetFiles> strays;
    if (variant.stray_index) {
      strays.push_back(files_of_index(store_, std::move(*variant.stray_index), folder_, findings_));
      for (const std::string& name : strays.back().shards) std::erase(names, name);
    }
    add_runs(names, strays);
    for (SetFiles& stray : strays) stray.stray = true;
    return strays;
  }

  bool check_numbering(const std::vector<std::string>& names) {
    struct Series {
      std::string example;
      std::set<u64> numbers;
    };
    std::map<std::pair<std::string, u64>, Series> all_series;
    for (const std::string& name : names) {
      const WeightsName parts = parsed(name);
      if (parts.count == 0) continue;
      Series& series = all_series[{parts.stem, parts.count}];
      series.example = name;
      series.numbers.insert(parts.number);
    }

    constexpr size_t most_reported = 10'000;  // A name can claim any count.
    size_t missing = 0;
    for (const auto& [key, series] : all_series) {
      const WeightsName parts = parsed(series.example);
      for (u64 number = 1; number <= parts.count && missing < most_reported; ++number) {
        if (series.numbers.contains(number)) continue;
        ++missing;
        std::string name = series.example;
        name.replace(parts.number_position, parts.number_digits,
                     fmt::format("{:0{}}", number, parts.number_digits));
        findings_.add(Code::missing_shard, {path(name)},
                      "shard {} of {} is missing; finish the download", number, parts.count);
      }
    }
    return missing == 0;
  }

  const Store& store_;
  const Path& folder_;
  Findings& findings_;
  std::map<std::string, Variant> variants_;
  std::optional<int> best_rank_;  // The lowest `kind_rank` of the shards, if there are any.
  bool consolidated_is_a_copy_ = false;
  std::set<std::string> series_of_model_;
};

}  // namespace

std::optional<Index> read_index(const Store& store, const Path& path, Findings& findings) {
  return reporting_errors(
      findings, [&] { return parse_index(store.read_text(path), path.string(), findings); });
}

SetFiles files_of_index(const Store& store, Index index, const Path& folder, Findings& findings) {
  const std::string index_file = Path(index.path).filename().string();
  const WeightsName name = parsed(index_file);
  SetFiles set;
  set.stem = name.stem;
  set.variant = name.variant;
  for (const std::string& shard : index.shards) {
    if (store.is_file(folder / shard)) {
      set.shards.push_back(shard);
      continue;
    }
    set.complete = false;
    findings.add(Code::missing_shard, {tidy(folder / shard).string()},
                 "{} lists this shard, but it is missing; finish the download", index_file);
  }
  if (index.shards.empty()) findings.add(Code::bad_index, {index.path}, "it lists no tensors");
  sort_shards(set.shards);
  set.index = std::move(index);
  return set;
}

std::vector<SetFiles> sort_into_sets(const Store& store, const Path& folder,
                                     std::span<const std::string> names, Findings& findings) {
  return Sorter(store, folder, names, findings).run();
}

namespace {

/// The index that lists the file. One that ought to, but does not parse, is reported.
std::optional<Index> find_index(const Store& store, const Path& folder, const std::string& own_name,
                                Findings& findings) {
  const WeightsName own = parsed(own_name);
  for (const std::string& name : store.list(folder)) {
    const auto parts = parse_any_weights_name(name);
    if (!parts || has_shard_extension(own_name) != parse_weights_name(name).has_value() ||
        !parts->is_index || name.starts_with('.'))
      continue;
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

/// Opens the index's other shards, keyed by their position in it. A faulty one is left out
/// silently, and matters only if a part is needed from it.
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
  std::vector<ShardWithFaults> opened = open_shards_apart(store, paths, {}, Policy{});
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
                                     const Path& folder, const OpenOptions& options,
                                     Findings& findings) {
  set.shards.push_back(open_shard(store, path, findings, options));
  const std::optional<Index> index = find_index(store, folder, path.filename().string(), findings);
  if (!index) {
    gather_tensors(set, nullptr, folder, findings);
    return std::nullopt;
  }
  gather_with_index(store, set, *index, folder, findings);
  return index->path;
}

}  // namespace unquant
