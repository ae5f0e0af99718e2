#include "remote/hub_cache.h"

#include <fmt/ranges.h>

#include "core/json.h"
#include "core/text.h"
#include "remote/hub_api.h"

namespace unquant::remote {
namespace {

class CachedInput final : public Input {
 public:
  CachedInput(std::unique_ptr<Input> file, const std::string& name, const FileInfo& info)
      : Input(name, info), file_(std::move(file)) {}

  void read(const Stripes& stripes, u8* out) const override { file_->read(stripes, out); }
  Medium medium() const override { return file_->medium(); }
  void keep(u64 offset, u64 length) const override { file_->keep(offset, length); }
  void release(u64 offset, u64 length) const override { file_->release(offset, length); }
  void check_unchanged() const override { file_->check_unchanged(); }

 private:
  std::unique_ptr<Input> file_;
};

Path repository_folder(const Path& cache, const Revision& revision) {
  return cache / fmt::format("models--{}", fmt::join(split(revision.repository, '/'), "--"));
}

}  // namespace

Snapshot::Snapshot(const Path& cache, const Revision& revision, std::string commit)
    : commit_(std::move(commit)),
      folder_(repository_folder(cache, revision) / "snapshots" / commit_) {}

std::optional<Snapshot> Snapshot::find_offline(const Path& cache, const Revision& revision) {
  const Path reference = repository_folder(cache, revision) / ("refs/" + revision.name);
  const std::string commit =
      is_hash(revision.name) ? revision.name : std::string(trimmed(first_line(reference)));
  if (!is_hash(commit)) return std::nullopt;
  Snapshot snapshot(cache, revision, commit);
  if (!snapshot.find("")) return std::nullopt;
  return snapshot;
}

std::optional<FileInfo> Snapshot::find(const std::string& path) const {
  return files_->find(folder_ / path);
}

std::vector<std::string> Snapshot::list(const std::string& folder) const {
  return files_->list(folder_ / folder);
}

std::vector<Path> Snapshot::recorded_paths() const {
  const Path record = folder_.parent_path().parent_path() / "trees" / (commit_ + ".json");
  std::vector<Path> paths;
  try {
    const Json tree = Json::parse(files_->read_text(record), record.string());
    for (const auto& [path, entry] : tree["files"].members()) {
      if (is_plain_path(path)) paths.emplace_back(path);
    }
  } catch (const Error&) {
    // Older versions of huggingface_hub keep no such record.
  }
  return paths;
}

std::optional<std::string> Snapshot::content_id(const std::string& path) const {
  std::error_code no_link;
  const Path blob = std::filesystem::read_symlink(folder_ / path, no_link);
  if (blob.parent_path().filename() != "blobs") return std::nullopt;
  return blob.filename().string();
}

std::unique_ptr<Input> Snapshot::open(const std::string& path, const std::string& name,
                                      const FileInfo& info) const {
  return std::make_unique<CachedInput>(files_->open(folder_ / path, Store::Content::weights), name,
                                       info);
}

}  // namespace unquant::remote
