#include "checkpoint/set_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "checkpoint/file_names.h"
#include "core/text.h"
#include "io/input.h"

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

bool is_consolidated(std::string_view name) { return name.starts_with("consolidated"); }

/// Sorts the files of one variant.
class VariantSorter {
 public:
  VariantSorter(const Path& folder, std::string variant, Findings& findings)
      : folder_(folder), variant_(std::move(variant)), findings_(findings) {}

  void add(const std::string& name) {
    (parsed(name).is_index ? indexes_ : shards_).push_back(name);
  }

  void sort_into(std::vector<SetFiles>& sets) {
    sort_shards(shards_);
    std::optional<SetFiles> main = indexed_set();
    if (!main) main = unindexed_set();
    if (!main) return;
    main->variant = variant_;
    const std::set<std::string> taken(main->shards.begin(), main->shards.end());
    const std::string main_name =
        main->index ? Path(main->index->path).filename().string() : main->shards.front();
    const bool indexed = main->index.has_value();
    const std::string single = shard_name(main->stem, variant_, 1, 1);
    sets.push_back(std::move(*main));

    std::map<std::string, SetFiles> strays;
    for (const std::string& name : shards_) {
      if (taken.contains(name)) continue;
      if (indexed && name == single) {
        findings_.add(Code::ambiguous_set, {path(name)},
                      "both {} and {} claim to be the model, and loaders disagree on which; pass "
                      "one of the two by name, or remove the other",
                      name, main_name);
      } else {
        findings_.add(Code::stray_file, {path(name)},
                      "not part of the checkpoint ({}), so not converted or copied; pass it by "
                      "name to use it",
                      main_name);
      }
      const WeightsName parts = parsed(name);
      SetFiles& stray = strays[fmt::format("{}/{}", parts.stem, parts.count)];
      stray.stem = parts.stem;
      stray.stray = true;
      stray.shards.push_back(name);
    }
    for (auto& [key, stray] : strays) sets.push_back(std::move(stray));
  }

 private:
  std::string path(const std::string& name) const {
    return (folder_ / name).lexically_normal().string();
  }

  std::optional<SetFiles> indexed_set() {
    const auto rank = [](const std::string& name) {
      return is_consolidated(name) ? 2 : is_standard_stem(parsed(name).stem) ? 0 : 1;
    };
    std::ranges::stable_sort(indexes_, {}, rank);
    const bool others = !std::ranges::all_of(shards_, is_consolidated);

    std::optional<SetFiles> chosen;
    for (const std::string& name : indexes_) {
      std::optional<Index> index = read_index(path(name), findings_);
      if (!index || (is_consolidated(name) && (others || chosen))) continue;
      const auto present = [&](const std::string& shard) { return is_file(folder_ / shard); };
      if (std::ranges::none_of(index->shards, present) && !shards_.empty()) {
        findings_.add(Code::stale_index, {path(name)},
                      "none of the shards that it lists is here, so it is ignored; other loaders "
                      "follow it and fail, so remove it");
      } else if (!chosen) {
        chosen = files_of_index(std::move(*index), folder_, findings_);
      } else if (rank(name) == rank(Path(chosen->index->path).filename().string())) {
        findings_.add(Code::ambiguous_set, {path(name)},
                      "{} describes another set of shards; pass one of the two by name",
                      chosen->index->path);
      }
    }
    return chosen;
  }

  std::optional<SetFiles> unindexed_set() {
    if (shards_.empty()) return std::nullopt;
    SetFiles set;
    set.shards = shards_;
    if (!std::ranges::all_of(shards_, is_consolidated)) std::erase_if(set.shards, is_consolidated);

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
                      "shard {} of {} is missing; the download may be incomplete", number,
                      parts.count);
      }
    }
    return missing == 0;
  }

  const Path& folder_;
  std::string variant_;
  Findings& findings_;
  std::vector<std::string> shards_;
  std::vector<std::string> indexes_;
};

}  // namespace

std::optional<Index> read_index(const Path& path, Findings& findings) {
  try {
    return parse_index(read_text_file(path), path.string(), findings);
  } catch (const Error& error) {
    findings.add(error.finding());
    return std::nullopt;
  }
}

SetFiles files_of_index(Index index, const Path& folder, Findings& findings) {
  const std::string index_file = Path(index.path).filename().string();
  const WeightsName name = parsed(index_file);
  SetFiles set;
  set.stem = name.stem;
  set.variant = name.variant;
  for (const std::string& shard : index.shards) {
    if (is_file(folder / shard)) {
      set.shards.push_back(shard);
      continue;
    }
    set.complete = false;
    findings.add(Code::missing_shard, {(folder / shard).lexically_normal().string()},
                 "{} lists this shard, but it is missing; the download may be incomplete",
                 index_file);
  }
  if (index.shards.empty()) findings.add(Code::bad_index, {index.path}, "it lists no tensors");
  sort_shards(set.shards);
  set.index = std::move(index);
  return set;
}

std::vector<SetFiles> sort_into_sets(const Path& folder, std::span<const std::string> names,
                                     Findings& findings) {
  std::map<std::string, VariantSorter> variants;
  for (const std::string& name : names) {
    const std::string variant = parsed(name).variant;
    variants.try_emplace(variant, folder, variant, findings).first->second.add(name);
  }
  std::vector<SetFiles> sets;
  for (auto& [variant, sorter] : variants) sorter.sort_into(sets);
  return sets;
}

}  // namespace unquant
