#include "commands/inspect.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/text.h"

namespace unquant {
namespace {

/// A name cut at the components that are numbers: n numbers between n + 1 texts.
struct Pattern {
  std::vector<std::string_view> texts;
  std::vector<u64> numbers;
};

Pattern cut(std::string_view name) {
  Pattern pattern;
  size_t text_begin = 0;
  for (size_t begin = 0, end = 0; begin < name.size(); begin = end + 1) {
    end = std::min(name.find_first_of("._", begin), name.size());
    const std::string_view word = name.substr(begin, end - begin);
    const auto number = parse_count(word);
    if (!number || (word.size() > 1 && word[0] == '0')) continue;
    pattern.texts.push_back(name.substr(text_begin, begin - text_begin));
    pattern.numbers.push_back(*number);
    text_begin = end;
  }
  pattern.texts.push_back(name.substr(text_begin));
  return pattern;
}

/// Formats sorted numbers as ranges: "7", "{0..60}", "{0,2,4..9}" or "{0..22..2}".
std::string range_text(const std::vector<u64>& sorted) {
  if (sorted.size() == 1) return std::to_string(sorted[0]);
  const u64 step = sorted[1] - sorted[0];
  const bool even = std::ranges::adjacent_find(
                        sorted, [&](u64 a, u64 b) { return b - a != step; }) == sorted.end();
  if (even && step > 1 && sorted.size() > 3)
    return fmt::format("{{{}..{}..{}}}", sorted.front(), sorted.back(), step);
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(sorted[first])
                                 : fmt::format("{}..{}", sorted[first], sorted[last]));
  }
  return fmt::format("{{{}}}", join(runs, ","));
}

struct Entry {
  std::vector<u64> numbers;  // The numbers that are not folded yet.
  Fold fold;                 // Its name is the part of the name after those numbers.
};

/// Merges the entries that differ only in their last number, which `text` comes before.
std::vector<Entry> fold_last_number(std::vector<Entry> entries, std::string_view text) {
  struct Group {
    std::vector<u64> values;
    size_t first = SIZE_MAX;
    u64 count = 0;
  };
  std::map<std::pair<std::vector<u64>, std::string>, Group> groups;
  for (Entry& entry : entries) {
    const u64 value = entry.numbers.back();
    entry.numbers.pop_back();
    Group& group = groups[{std::move(entry.numbers), std::move(entry.fold.name)}];
    group.values.push_back(value);
    group.first = std::min(group.first, entry.fold.first);
    group.count += entry.fold.count;
  }
  std::vector<Entry> folded;
  for (auto& [key, group] : groups) {
    std::ranges::sort(group.values);
    folded.push_back({key.first,
                      {fmt::format("{}{}{}", text, range_text(group.values), key.second),
                       group.first, group.count}});
  }
  return folded;
}

void count(Totals& totals, const auto& tensor, u64 parameters, u64 dense_bytes) {
  ++totals.tensors;
  totals.parameters += parameters;
  totals.stored_bytes += tensor.stored_bytes();
  totals.dense_bytes += dense_bytes;
}

}  // namespace

std::vector<Fold> fold_names(std::span<const Foldable> items) {
  constexpr size_t most_numbers = 8;
  std::map<std::pair<std::vector<std::string_view>, std::string_view>, std::vector<Entry>> families;
  for (size_t i = 0; i < items.size(); ++i) {
    Pattern pattern = cut(items[i].name);
    if (pattern.numbers.size() > most_numbers) pattern = {{items[i].name}, {}};
    Entry entry{std::move(pattern.numbers), {std::string(pattern.texts.back()), i, 1}};
    families[{std::move(pattern.texts), items[i].traits}].push_back(std::move(entry));
  }

  std::vector<Fold> folds;
  for (auto& [family, entries] : families) {
    for (size_t n = family.first.size() - 1; n > 0; --n)
      entries = fold_last_number(std::move(entries), family.first[n - 1]);
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.fold.first; });
    for (Entry& entry : entries) folds.push_back(std::move(entry.fold));
  }
  return folds;
}

InspectReport inspect(const InspectOptions& options, Findings& findings) {
  ModelLoader loader(options.model);
  InspectReport report{loader.load(options.source, findings), {}};
  loader.finish(findings);

  OutputTypes types(options.types);
  for (const ModelSet& set : report.model->sets) {
    InspectedSet inspected{&set, types.decoded_type(set), types.of(set), {}, {}};
    for (size_t i = 0; i < set.tensors.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      for (Totals* totals : {&inspected.totals, &inspected.formats[format_of(tensor)]}) {
        count(*totals, tensor, element_count(tensor.shape),
              dense_bytes(tensor, inspected.types[i]));
      }
    }
    for (const RefusedWeight& tensor : set.refused) {
      for (Totals* totals : {&inspected.totals, &inspected.formats["undecodable"]}) {
        count(*totals, tensor, 0, 0);
        totals->undecodable_bytes += tensor.stored_bytes();
      }
    }
    report.sets.push_back(std::move(inspected));
  }
  types.report_unused(findings);
  return report;
}

std::string format_of(const OutputTensor& tensor) {
  return tensor.quantized() ? tensor.main_recipe().format
                            : std::string(dtype_name(tensor.stored_dtype()));
}

std::vector<const StoredTensor*> stored_tensors(const ModelSet& set) {
  const auto& all = set.weights->tensors;
  std::vector<const StoredTensor*> own(
      all.begin(), all.begin() + static_cast<std::ptrdiff_t>(set.weights->own_count));
  if (set.unselected == 0) return own;
  std::unordered_set<const StoredTensor*> used;
  const auto add = [&](const std::vector<const StoredTensor*>& parts) {
    used.insert(parts.begin(), parts.end());
  };
  for (const OutputTensor& tensor : set.tensors) add(tensor.parts());
  for (const RefusedWeight& weight : set.refused) add(weight.parts);
  std::erase_if(own, [&](const StoredTensor* tensor) { return !used.contains(tensor); });
  return own;
}

}  // namespace unquant
