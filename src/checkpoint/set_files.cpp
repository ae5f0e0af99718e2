#include "checkpoint/set_files.h"

#include <algorithm>
#include <climits>
#include <map>
#include <set>
#include <tuple>

#include "checkpoint/file_names.h"
#include "core/text.h"
#include "io/locator.h"

namespace unquant {
namespace {

WeightsName parsed(std::string_view name) {
  return parse_weights_name(name).value_or(WeightsName{});
}

/// By stem, then by number, so that shard 10 follows shard 9 however they are padded.
void sort_shards(std::vector<std::string>& names) {
  std::ranges::sort(names, {}, [](const std::string& name) {
    const WeightsName parts = parsed(name);
    return std::tuple(parts.stem, parts.number, name);
  });
}

bool is_adapter(std::string_view name) { return parsed(name).stem == "adapter_model"; }

/// Where a folder holds several kinds of weights, those of the lowest rank are the checkpoint:
/// `consolidated` files are a second copy of the model, and an adapter is no part of it.
int kind_rank(std::string_view name) {
  return is_adapter(name) ? 2 : name.starts_with("consolidated") ? 1 : 0;
}

/// The shards and indexes of one variant, and the set that a loader would make of them.
struct Variant {
  std::vector<std::string> shards;
  std::vector<std::string> indexes;
  std::optional<SetFiles> main;
  std::optional<Index> stray_index;  ///< Of outranked shards.
};

std::string name_of(const SetFiles& set) {
  return set.index ? Path(set.index->path).filename().string() : set.shards.front();
}

class Sorter {
 public:
  Sorter(const Store& store, const Path& folder, std::span<const std::string> names,
         Findings& findings)
      : store_(store), folder_(folder), findings_(findings) {
    for (const std::string& name : names) {
      const WeightsName parts = parsed(name);
      Variant& variant = variants_[parts.variant];
      (parts.is_index ? variant.indexes : variant.shards).push_back(name);
      if (!parts.is_index) best_rank_ = std::min(best_rank_.value_or(INT_MAX), kind_rank(name));
    }
  }

  std::vector<SetFiles> run() {
    bool indexed = false;
    for (auto& [name, variant] : variants_) {
      sort_shards(variant.shards);
      choose_index(variant);
      indexed |= variant.main.has_value();
    }
    std::string first_set;
    for (auto& [name, variant] : variants_) {
      if (!variant.main) variant.main = unindexed_set(variant.shards, indexed);
      if (!variant.main) continue;
      variant.main->variant = name;
      if (first_set.empty()) first_set = name_of(*variant.main);
    }
    std::vector<SetFiles> sets;
    for (auto& [name, variant] : variants_) {
      std::vector<SetFiles> strays = strays_of(variant, first_set);
      if (variant.main) sets.push_back(std::move(*variant.main));
      std::ranges::move(strays, std::back_inserter(sets));
    }
    return sets;
  }

 private:
  std::string path(const std::string& name) const { return tidy(folder_ / name).string(); }

  bool is_outranked(const std::string& name) const {
    return best_rank_ && kind_rank(name) > *best_rank_;
  }

  void choose_index(Variant& variant) {
    const auto rank = [](const std::string& name) {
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
      }
    }
  }

  /// Beside another variant's index, only files that loaders look for make a set.
  std::optional<SetFiles> unindexed_set(std::vector<std::string> shards, bool beside_index) {
    std::erase_if(shards, [&](const std::string& name) {
      return is_outranked(name) || (beside_index && !is_standard_stem(parsed(name).stem));
    });
    if (shards.empty()) return std::nullopt;
    SetFiles set;
    set.shards = std::move(shards);

    std::set<std::string> stems;
    for (const std::string& name : set.shards) stems.insert(parsed(name).stem);
    if (stems.size() == 1) {
      set.stem = *stems.begin();
    } else {
      findings_.add(
          Code::mixed_stems, {folder_.string()},
          "with no index, {} are taken as one checkpoint; if they are not, pass one by name",
          first_few(set.shards));
    }
    set.complete = check_numbering(set.shards);
    return set;
  }

  std::vector<SetFiles> strays_of(Variant& variant, const std::string& first_set) {
    const SetFiles* main = variant.main ? &*variant.main : nullptr;
    std::set<std::string> taken;
    if (main) taken.insert(main->shards.begin(), main->shards.end());
    std::vector<std::string> names = variant.shards;
    std::erase_if(names, [&](const std::string& name) { return taken.contains(name); });
    for (const std::string& name : names) {
      if (main && main->index && name == shard_name(main->stem, main->variant, 1, 1)) {
        findings_.add(Code::ambiguous_set, {path(name)},
                      "both {} and {} claim to be the model, and loaders disagree on which; pass "
                      "one of the two by name, or remove the other",
                      name, name_of(*main));
      } else if (is_adapter(name)) {
        // Publishing an adapter beside its base is no fault.
        findings_.add(make_finding(Code::stray_file, {path(name)},
                                   "an adapter is no part of the model, so it is not merged, "
                                   "converted or copied; pass it by name to convert it"),
                      findings_.policy().validating() ? Severity::note : Severity::warning);
      } else {
        findings_.add(Code::stray_file, {path(name)},
                      "not part of the checkpoint ({}), so not converted or copied; pass it by "
                      "name to use it",
                      main ? name_of(*main) : first_set);
      }
    }
    if (!findings_.policy().validating()) return {};

    std::vector<SetFiles> strays;
    if (variant.stray_index) {
      strays.push_back(files_of_index(store_, std::move(*variant.stray_index), folder_, findings_));
      for (const std::string& name : strays.back().shards) std::erase(names, name);
    }
    std::map<std::pair<std::string, u64>, size_t> series;
    for (const std::string& name : names) {
      const WeightsName parts = parsed(name);
      const auto [place, is_new] =
          series.emplace(std::pair(parts.stem, parts.count), strays.size());
      if (is_new) strays.emplace_back().stem = parts.stem;
      strays[place->second].shards.push_back(name);
    }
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
  std::optional<int> best_rank_;  // Among the shards, if there are any.
};

}  // namespace

std::optional<Index> read_index(const Store& store, const Path& path, Findings& findings) {
  try {
    return parse_index(store.read_text(path), path.string(), findings);
  } catch (const Error& error) {
    rethrow_if_fatal(error);
    findings.add(error.finding());
    return std::nullopt;
  }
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

}  // namespace unquant
