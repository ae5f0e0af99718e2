#include "checkpoint/gguf_files.h"

#include <algorithm>
#include <deque>

#include "base/json_text.h"
#include "base/text.h"
#include "base/threads.h"
#include "checkpoint/file_names.h"
#include "container/gguf.h"
#include "storage/files.h"

namespace unquant {
namespace {

constexpr std::string_view gguf_extension = ".gguf";

/// STEM-0000i-of-0000n.gguf, as llama-gguf-split names the parts of a model.
struct PartName {
  std::string stem;
  u64 number;
  u64 count;
  std::string extension;

  std::string of_part(u64 part) const {
    return fmt::format("{}-{:05}-of-{:05}{}", stem, part, count, extension);
  }
};

std::optional<PartName> parse_part_name(const std::string& name) {
  constexpr size_t digits = 5;
  constexpr size_t ending = std::string_view("-00001-of-00002.gguf").size();
  if (name.size() < ending || !has_gguf_name(name)) return std::nullopt;
  const size_t at = name.size() - ending;
  const PartName parsed{name.substr(0, at), parse_count(name.substr(at + 1, digits)).value_or(0),
                        parse_count(name.substr(at + 5 + digits, digits)).value_or(0),
                        name.substr(name.size() - gguf_extension.size())};
  const bool fits = parsed.number >= 1 && parsed.number <= parsed.count;
  return fits && parsed.of_part(parsed.number) == name ? std::optional(parsed) : std::nullopt;
}

struct GgufPart {
  u64 number = 1;
  std::unique_ptr<Input> file;
  GgufHeader contents{};
};

class GgufGathering {
 public:
  GgufGathering(const Store& store, WeightSet& set, const Path& path, Findings& findings)
      : store_(store),
        set_(set),
        path_(path),
        name_(parse_part_name(path.filename().string())),
        findings_(findings) {}

  void run(bool among_others) {
    GgufPart& given = parts_.emplace_back(GgufPart{1, store_.open(path_, Store::Content::weights)});
    given.contents = read_gguf_header(*given.file, findings_);
    // Merging leaves a count of 0, and often the name of a part.
    const GgufKeys::Value* stated = given.contents.keys.find("split.count");
    const i64 count = stated ? stated->integer.value_or(-1) : 0;
    if (count < 0) {
      report(given, "split.count is not a count, so other parts of the model may be missing");
    } else if (name_ && (count != 0 || among_others || !given.contents.has_all_keys)) {
      given.number = name_->number;
      if (has_key(given, "split.count", name_->count, "its name says")) open_other_parts();
    } else if (count > 1) {
      report(given, fmt::format("split.count is {0}, but its name is not that of a part, such as "
                                "NAME-00001-of-{0:05}.gguf; restore the names of all parts",
                                count));
    }

    set_.stem = "model";
    set_.gguf = std::move(parts_.front().contents.keys);
    for (GgufPart& part : parts_) {
      if (&part != &parts_.front()) part.contents.header.metadata.clear();
      set_.shards.push_back({std::move(part.file), std::move(part.contents.header)});
    }
    gather_tensors(set_, nullptr, {}, findings_);
  }

 private:
  void report(const GgufPart& part, const std::string& message) {
    findings_.add(Code::bad_gguf, {part.file->path()}, "{}", message);
    set_.extent = WeightSet::Extent::damaged;
  }

  /// A header that could not be read has been reported, and gets the benefit of the doubt.
  bool has_key(const GgufPart& part, std::string_view key, u64 expected, std::string_view witness) {
    const std::optional<i64> stated = part.contents.keys.integer(key);
    if (!part.contents.has_all_keys || stated == static_cast<i64>(expected)) return true;
    report(part, fmt::format("{} is {}, but {} {}; the parts may have been renamed or mixed up",
                             key, stated ? std::to_string(*stated) : "absent", witness, expected));
    return false;
  }

  void open_other_parts() {
    if (name_->count == 1) return;
    find_other_parts();
    // In order, whichever thread is first.
    std::deque<Findings> faults;
    for (size_t i = 1; i < parts_.size(); ++i) faults.emplace_back(findings_.policy());
    const u64 readers = is_far(parts_.front().file->medium()) ? far_readers : 1;
    for_each_in_parallel(faults.size(), readers, [&](u64 i) {
      parts_[i + 1].contents = read_gguf_header(*parts_[i + 1].file, faults[i]);
    });
    for (const Findings& of_part : faults) {
      for (const Finding& fault : of_part.all()) findings_.add(fault);
    }
    std::ranges::sort(parts_, {}, &GgufPart::number);
    check_numbering();
  }

  void find_other_parts() {
    const std::string& whole = path_.native();
    const std::string folder = whole.substr(0, whole.size() - path_.filename().native().size());
    for (u64 number = 1; number <= name_->count; ++number) {
      check_interrupt();
      if (number == name_->number) continue;
      const Path path = folder + name_->of_part(number);
      if (store_.is_file(path)) {
        parts_.push_back({number, store_.open(path, Store::Content::weights)});
        continue;
      }
      set_.extent = WeightSet::Extent::damaged;
      findings_.add(Code::missing_shard, {path.string()},
                    "part {} of {} is missing; finish the download", number, name_->count);
    }
  }

  void check_numbering() {
    bool all_counted = parts_.size() == name_->count;
    u64 total = 0;
    for (const GgufPart& part : parts_) {
      has_key(part, "split.count", name_->count, "its name says");
      has_key(part, "split.no", part.number - 1, "by its name it must be");
      all_counted &= part.contents.header.complete;
      total += part.contents.header.tensors.size();
    }
    for (const GgufPart& part : parts_) {
      if (!all_counted || !has_key(part, "split.tensors.count", total, "the parts have")) break;
    }
  }

  const Store& store_;
  WeightSet& set_;
  const Path& path_;
  std::optional<PartName> name_;
  Findings& findings_;
  std::vector<GgufPart> parts_;
};

}  // namespace

bool has_gguf_name(std::string_view name) { return lowercase(name).ends_with(gguf_extension); }

bool is_taken_for_gguf(const Store& store, const Path& path) {
  if (has_shard_extension(path.native())) return false;
  const auto file = store.open(path, Store::Content::other);
  const std::string start = file->read_text(0, std::min<u64>(file->size(), 9));
  if (start.starts_with(gguf_magic)) return true;
  // A length that fits in 32 bits, and then JSON.
  const bool is_safetensors = start.size() == 9 && start.substr(4, 4) == std::string(4, '\0') &&
                              (start[8] == '{' || is_json_space(start[8]));
  return has_gguf_name(path.native()) && !is_safetensors;
}

std::optional<Path> choose_gguf_model(const Path& folder, std::span<const std::string> names,
                                      Findings& findings) {
  std::set<std::string> seen;
  std::vector<std::string> models;
  for (const std::string& name : names) {
    const auto part = parse_part_name(name);
    if (seen.insert(part ? part->of_part(1) : name).second) models.push_back(name);
  }
  if (models.size() == 1) return tidy(folder / models.front());
  findings.add(Code::ambiguous_set, {folder.string()},
               "it holds {} GGUF models; pass one of them by name: {}", models.size(),
               first_few(models, 40));
  return std::nullopt;
}

void gather_gguf(const Store& store, WeightSet& set, const Path& path, bool among_others,
                 Findings& findings) {
  GgufGathering(store, set, path, findings).run(among_others);
}

}  // namespace unquant
