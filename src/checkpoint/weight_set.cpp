#include "checkpoint/weight_set.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "container/training.h"
#include "storage/files.h"

namespace unquant {
namespace {

std::string file_name(const StoredTensor& tensor) {
  return Path(tensor.file->path()).filename().string();
}

void add_tensor(WeightSet& set, const StoredTensor& tensor) {
  if (set.position.insert(tensor.name).second) set.tensors.push_back(&tensor);
}

void join_pieces(WeightSet& set, Findings& findings) {
  set.was_in_pieces = true;
  // Joining replaces the headers, which then no longer show that one was damaged.
  if (std::ranges::any_of(set.shards, [](const Shard& each) { return !each.header.complete; }))
    set.extent = WeightSet::Extent::damaged;
  if (findings.policy().judges_loading()) check_for_cut_downloads(set.shards, findings);
  try {
    join_safetensors_pieces(set.shards);
  } catch (const Error& error) {
    report_unreadable(error, findings);
    for (Shard& shard : set.shards) shard.header = {};
  }
}

void gather_without_index(WeightSet& set, Findings& findings) {
  for (const Shard& shard : set.shards) {
    for (const StoredTensor& tensor : shard.header.tensors) {
      if (const StoredTensor* first = set.find(tensor.name)) {
        findings.add(Code::duplicate_tensor, tensor.location(), "tensor {} is in both {} and {}{}",
                     quote(tensor.name), file_name(*first), file_name(tensor),
                     set.container->is_self_contained
                         ? "; they may be parts of different models"
                         : ", and no index chooses; pass one file by name");
      }
      add_tensor(set, tensor);
    }
  }
}

class IndexedGathering {
 public:
  IndexedGathering(WeightSet& set, const Index& index, const Path& folder, Findings& findings)
      : set_(set), index_(index), findings_(findings) {
    std::unordered_map<std::string_view, const Shard*> by_path;
    for (const Shard& shard : set.shards) by_path.emplace(shard.file->path(), &shard);
    for (const std::string& name : index.shards) {
      shards_.push_back(by_path[tidy(folder / name).string()]);
    }
  }

  void run() {
    if (gather_if_all_agree()) return;
    clear_tensors();
    listed_.reserve(index_.entries.size());
    for (const auto& entry : index_.entries) listed_.insert(entry.tensor);
    found_.resize(index_.entries.size());
    std::vector<const StoredTensor*> misplaced;
    for (const Shard& shard : set_.shards) {
      for (const StoredTensor& tensor : shard.header.tensors) {
        const auto entry = listed_.find(tensor.name);
        if (entry && shards_[index_.entries[*entry].shard] == &shard) {
          found_[*entry] = true;
          add_tensor(set_, tensor);
        } else {
          misplaced.push_back(&tensor);
        }
      }
    }
    for (const StoredTensor* tensor : misplaced) place(*tensor);
    if (!misplaced.empty()) restore_order();
    report_missing();
  }

 private:
  /// Handles the usual case, where index and shards agree, without a lookup table of the index.
  bool gather_if_all_agree() {
    size_t stored = 0;
    for (const Shard& shard : set_.shards) {
      stored += shard.header.tensors.size();
      for (const StoredTensor& tensor : shard.header.tensors) add_tensor(set_, tensor);
    }
    return stored == set_.tensors.size() && stored == index_.entries.size() &&
           std::ranges::all_of(index_.entries, [&](const Index::Entry& entry) {
             const StoredTensor* tensor = set_.find(entry.tensor);
             const Shard* shard = shards_[entry.shard];
             return tensor && shard && tensor->file == shard->file.get();
           });
  }

  void clear_tensors() {
    set_.tensors.clear();
    set_.position = {};
  }

  void place(const StoredTensor& tensor) {
    const auto entry = listed_.find(tensor.name);
    const StoredTensor* other = set_.find(tensor.name);
    if (other && entry && found_[*entry]) {
      findings_.add(stale_copy_finding(tensor, file_name(*other)));
    } else if (other) {
      findings_.add(Code::duplicate_tensor, tensor.location(),
                    "tensor {} is in both {} and {}, and the index chooses neither",
                    quote(tensor.name), file_name(*other), file_name(tensor));
    } else if (entry) {
      findings_.add(Code::wrong_shard, tensor.location(),
                    "tensor {} is here, but the index puts it in {}; rebuild the index",
                    quote(tensor.name), index_.shards[index_.entries[*entry].shard]);
    } else {
      findings_.add(Code::unindexed_tensor, tensor.location(),
                    "tensor {} is not in the index, so some loaders skip it; rebuild the index",
                    quote(tensor.name));
    }
    add_tensor(set_, tensor);
  }

  void restore_order() {
    std::vector<const StoredTensor*> ordered;
    for (const Shard& shard : set_.shards) {
      for (const StoredTensor& tensor : shard.header.tensors) {
        if (set_.find(tensor.name) == &tensor) ordered.push_back(&tensor);
      }
    }
    clear_tensors();
    for (const StoredTensor* tensor : ordered) add_tensor(set_, *tensor);
  }

  void report_missing() {
    std::set<std::pair<const Shard*, std::string_view>> unreadable;
    for (const Shard& shard : set_.shards) {
      for (const Finding& finding : shard.header.unreadable)
        unreadable.emplace(&shard, finding.location.tensor);
    }
    for (size_t i = 0; i < found_.size(); ++i) {
      const Index::Entry& entry = index_.entries[i];
      const Shard* shard = shards_[entry.shard];
      if (found_[i] || set_.find(entry.tensor) || unreadable.contains({shard, entry.tensor}))
        continue;
      set_.unavailable.insert(entry.tensor);
      set_.extent = WeightSet::Extent::damaged;
      if (!shard || !shard->header.complete) continue;  // The shard itself has been reported.
      findings_.add(missing_tensor_finding(index_, entry));
    }
  }

  WeightSet& set_;
  const Index& index_;
  Findings& findings_;
  std::vector<const Shard*> shards_;  // In the index's numbering; null if missing.
  NameTable listed_;                  // Numbered as the index's entries are.
  std::vector<bool> found_;           // Whether each entry's tensor is where it says.
};

void check_index_metadata(const WeightSet& set, const Index& index, Findings& findings) {
  if (!index.has_metadata) {
    findings.add(Code::index_metadata, {index.path},
                 "the index has no 'metadata' object, without which transformers cannot load it");
  }
  if (!index.total_size || set.extent == WeightSet::Extent::damaged) return;
  u64 total = 0;
  for (const StoredTensor* tensor : set.tensors) total += tensor->bytes;
  if (*index.total_size != static_cast<double>(total)) {
    findings.add(Code::total_size, {index.path},
                 "total_size is {:.0f}, but the tensors have {} bytes; the index may be outdated",
                 *index.total_size, total);
  }
}

}  // namespace

const StoredTensor* WeightSet::find(std::string_view name) const {
  const auto found = position.find(name);
  return found ? tensors[*found] : nullptr;
}

Metadata WeightSet::metadata() const {
  Metadata merged;
  for (const Shard& shard : shards) {
    merged.insert(shard.header.metadata.begin(), shard.header.metadata.end());
  }
  return merged;
}

std::string WeightSet::label() const {
  if (!own_name.empty()) return (folder / stem).string();
  if (variant.empty()) return folder.string();
  return folder.empty() ? variant : folder.string() + ":" + variant;
}

std::string WeightSet::qualified(std::string_view name) const {
  if (folder.empty() && variant.empty() && own_name.empty()) return std::string(name);
  return fmt::format("{}/{}", label(), name);
}

Finding stale_copy_finding(const StoredTensor& stale, std::string_view chosen_shard) {
  return make_finding(Code::stale_copy, stale.location(),
                      "tensor {} is also in {}, which the index chooses; transformers may load "
                      "this stale copy instead, so remove it",
                      quote(stale.name), chosen_shard);
}

Finding missing_tensor_finding(const Index& index, const Index::Entry& entry) {
  return make_finding(Code::missing_tensor, {index.path, entry.tensor},
                      "tensor {} is indexed to {}, but no shard has it, so loaders leave it unset; "
                      "restore it, or rebuild the index",
                      quote(entry.tensor), index.shards[entry.shard]);
}

void gather_tensors(WeightSet& set, const Index* index, const Path& folder, Findings& findings) {
  if (std::ranges::any_of(set.shards, holds_pieces)) {
    index = nullptr;
    join_pieces(set, findings);
  }
  size_t count = 0;
  for (const Shard& shard : set.shards) {
    count += shard.header.tensors.size();
    if (!shard.header.complete) set.extent = WeightSet::Extent::damaged;
  }
  set.position.reserve(count);
  if (index) {
    IndexedGathering(set, *index, folder, findings).run();
    check_index_metadata(set, *index, findings);
    set.index_path = index->path;
    set.total_parameters = index->total_parameters;
  } else {
    gather_without_index(set, findings);
  }
  set.own_count = set.tensors.size();
}

void borrow_tensors(WeightSet& set, Shard shard,
                    const std::function<bool(const StoredTensor&)>& wanted) {
  for (const StoredTensor& tensor :
       set.borrowed_shards.emplace_back(std::move(shard)).header.tensors) {
    if (!wanted(tensor)) continue;
    add_tensor(set, tensor);
    set.unavailable.erase(tensor.name);
  }
}

}  // namespace unquant
