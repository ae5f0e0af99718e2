#include "storage/remote/remote_store.h"

#include <algorithm>
#include <atomic>
#include <random>

#include "base/hash.h"
#include "base/text.h"
#include "storage/files.h"
#include "storage/remote/content_check.h"
#include "storage/remote/hub.h"
#include "storage/remote/remote_file.h"

namespace unquant::remote {
namespace {

/// Describes a remote file or folder, with a device and inode that no other file has.
FileInfo new_remote_info(FileInfo::Kind kind, u64 size = 0) {
  static std::atomic<u64> made{0};
  return {.kind = kind, .device = UINT64_MAX, .inode = ++made, .size = size};
}

i64 as_time(std::string_view content_id) { return static_cast<i64>(hash_of_text(content_id)); }

class ListedRepository final : public Tree {
 public:
  ListedRepository(Client& client, const Revision& revision, const std::string& commit,
                   Listing listing)
      : client_(client),
        revision_(revision),
        cached_(client.environment().cache, revision, commit),
        listing_(std::move(listing)) {
    folders_[""].info = new_remote_info(FileInfo::Kind::folder);
    for (const auto& [path, file] : listing_) add_to_folder(path);
  }

  std::optional<FileInfo> find(const std::string& path) override {
    if (const auto folder = folders_.find(path); folder != folders_.end())
      return folder->second.info;
    return listing_.contains(path) ? std::optional(file_at(path).info) : std::nullopt;
  }

  std::vector<std::string> list(const std::string& folder) override {
    const auto found = folders_.find(folder);
    if (found == folders_.end()) return {};
    return {found->second.names.begin(), found->second.names.end()};
  }

  std::unique_ptr<Input> open(const std::string& path, const std::string& name,
                              const FileInfo& info) override {
    File& file = file_at(path);
    const ListedFile& listed = listing_.at(path);
    if (!file.check) file.check = make_content_check(name, listed);
    if (file.is_cached) return with_content_check(cached_.open(path), name, info, file.check);
    if (!file.remote) {
      file.remote = std::make_shared<RemoteFile>(
          client_, Subject{name, revision_, path},
          file_url(client_.environment().endpoint, revision_, cached_.commit(), path), listed);
    }
    return with_content_check(open_remote_input(file.remote, name, info), name, info, file.check);
  }

 private:
  struct Folder {
    FileInfo info;
    std::set<std::string> names;
  };

  struct File {
    FileInfo info;
    bool is_cached = false;
    std::shared_ptr<RemoteFile> remote;  // Shared by its inputs, so that it is resolved once.
    std::shared_ptr<ContentCheck> check;
  };

  void add_to_folder(Path path) {
    for (bool is_new = true; is_new; path = path.parent_path()) {
      Folder& folder = folders_[path.parent_path().string()];
      is_new = !folder.info.is_folder();
      if (is_new) folder.info = new_remote_info(FileInfo::Kind::folder);
      folder.names.insert(path.filename().string());
    }
  }

  File& file_at(const std::string& path) {
    File& file = files_[path];
    if (file.info.is_file()) return file;
    const ListedFile& listed = listing_.at(path);
    const FileInfo copy = cached_copy(path);
    file.is_cached = copy.is_file() && copy.size == listed.size;
    // A copy keeps its own identity, by which a DEST that would replace it is refused.
    file.info = file.is_cached ? copy : new_remote_info(FileInfo::Kind::file, listed.size);
    file.info.modified_ns = as_time(listed.content_id);
    file.info.permissions = FileInfo().permissions;
    return file;
  }

  FileInfo cached_copy(const std::string& path) const {
    try {
      return cached_.find(path).value_or(FileInfo{});
    } catch (const Error&) {
      return {};  // The cache may be another user's, and is not needed.
    }
  }

  Client& client_;
  Revision revision_;
  Snapshot cached_;
  Listing listing_;
  std::map<std::string, Folder> folders_;
  std::map<std::string, File> files_;  // Filled on first use.
};

class OfflineRepository final : public Tree {
 public:
  explicit OfflineRepository(Snapshot snapshot) : snapshot_(std::move(snapshot)) {
    for (const Path& path : snapshot_.recorded_paths()) {
      // Loaders fetch only the weights that they need, and a missing shard is noticed in any case.
      const std::string name = path.filename().string();
      if (!contains_any(name, {".safetensors", ".gguf", ".bin", ".onnx", ".h5", ".msgpack"}))
        recorded_[path.parent_path()].insert(name);
    }
  }

  std::optional<FileInfo> find(const std::string& path) override {
    std::optional<FileInfo> info = snapshot_.find(path);
    if (const auto id = snapshot_.content_id(path); info && id) info->modified_ns = as_time(*id);
    return info;
  }

  /// A file that was never fetched is listed but not found, just as a broken link is.
  std::vector<std::string> list(const std::string& folder) override {
    std::set<std::string> names = recorded_[folder];
    for (std::string& name : snapshot_.list(folder)) names.insert(std::move(name));
    return {names.begin(), names.end()};
  }

  std::unique_ptr<Input> open(const std::string& path, const std::string& name,
                              const FileInfo& info) override {
    std::shared_ptr<ContentCheck>& check = checks_[path];
    if (!check) {
      // Where Git itself uses SHA-256, a blob's name does not tell which kind of hash it is.
      const std::string id =
          snapshot_.commit().size() == 40 ? snapshot_.content_id(path).value_or("") : "";
      check = make_content_check(name, {info.size, id, id.size() == 64});
    }
    return with_content_check(snapshot_.open(path), name, info, check);
  }

 private:
  Snapshot snapshot_;
  std::map<Path, std::set<std::string>> recorded_;  // By folder.
  std::map<std::string, std::shared_ptr<ContentCheck>> checks_;
};

/// A tree whose top is its one file.
class SingleFile final : public Tree {
 public:
  SingleFile(Client& client, const std::string& name, const Url& url)
      : file_(std::make_shared<RemoteFile>(client, Subject{name}, url)) {
    const FileVersion version = file_->version();
    std::string id = version.etag.empty() ? version.last_modified : version.etag;
    if (id.empty()) {  // Then no other run can be known to have read the same bytes.
      std::random_device random;
      id = fmt::format("{} {}", random(), random());
    }
    info_ = new_remote_info(FileInfo::Kind::file, version.size);
    // Many servers make a tag from the time and the size, which two files can share.
    info_.modified_ns = as_time(fmt::format("{} {}", url.path, id));
  }

  std::optional<FileInfo> find(const std::string& path) override {
    return path.empty() ? std::optional(info_) : std::nullopt;
  }

  std::vector<std::string> list(const std::string& /*folder*/) override { return {}; }

  std::unique_ptr<Input> open(const std::string& /*path*/, const std::string& name,
                              const FileInfo& info) override {
    return open_remote_input(file_, name, info);
  }

 private:
  std::shared_ptr<RemoteFile> file_;
  FileInfo info_;
};

/// Pins the revision and lists it; or, offline, finds it in the cache.
std::unique_ptr<Tree> open_repository(Client& client, const std::string& name,
                                      const Revision& revision) {
  const Subject subject{name, revision};
  const auto announce = [&](const std::string& commit) {
    client.listeners().pinned(fmt::format("Reading {} at commit {}.", revision.repository, commit));
  };
  if (client.environment().offline) {
    auto snapshot = Snapshot::find_offline(client.environment().cache, revision);
    if (!snapshot) fail_offline(subject);
    announce(snapshot->commit());
    return std::make_unique<OfflineRepository>(std::move(*snapshot));
  }
  const std::string commit = pin_commit(client, subject, revision);
  announce(commit);
  return std::make_unique<ListedRepository>(client, revision, commit,
                                            list_files(client, subject, revision, commit));
}

std::unique_ptr<Tree> open_single_file(Client& client, const std::string& name, const Url& url) {
  if (client.environment().offline) fail_offline({name});
  return std::make_unique<SingleFile>(client, name, url);
}

std::string without_final_slash(const Path& path) {
  const std::string text = tidy(path).string();
  return text.substr(0, text.find_last_not_of('/') + 1);
}

}  // namespace

std::string RemoteStore::admit(const std::string& url) {
  const Address address = parse_address(url, client_.environment().endpoint);
  const auto* hub = std::get_if<HubAddress>(&address);
  return hub ? admit_repository(*hub) : admit_file(std::get<Url>(address));
}

std::string RemoteStore::admit_repository(const HubAddress& address) {
  const auto known = std::ranges::find_if(sources_, [&](const Source& source) {
    const auto* revision = std::get_if<Revision>(&source.where);
    return revision && *revision == address.revision;
  });
  roots_.emplace(address.root, known != sources_.end()
                                   ? &*known
                                   : &sources_.emplace_back(Source{address.revision}));
  return address.path.empty() ? address.root : address.root + "/" + address.path;
}

std::string RemoteStore::admit_file(const Url& url) {
  // URLs that differ only in their secrets may be different files: https://2@host/path is the next.
  for (u64 number = 1;; ++number) {
    std::string name = without_final_slash(fmt::format("{}://{}{}{}", url.scheme,
                                                       number > 1 ? fmt::format("{}@", number) : "",
                                                       url.authority, url.path));
    Source*& source = roots_[name];
    if (!source) source = &sources_.emplace_back(Source{url});
    if (std::get<Url>(source->where).text == url.text) return name;
  }
}

std::optional<FileInfo> RemoteStore::find(const Path& path) const {
  if (!is_url(path)) return local_->find(path);
  const std::lock_guard lock(mutex_);
  const auto place = place_of(path);
  return place ? place->tree.find(place->path) : std::nullopt;
}

std::vector<std::string> RemoteStore::list(const Path& folder) const {
  if (!is_url(folder)) return local_->list(folder);
  const std::lock_guard lock(mutex_);
  const auto place = place_of(folder);
  return place ? place->tree.list(place->path) : std::vector<std::string>();
}

Path RemoteStore::resolve(const Path& path) const {
  return is_url(path) ? Path(without_final_slash(path)) : local_->resolve(path);
}

std::unique_ptr<Input> RemoteStore::open(const Path& path, Content content) const {
  if (!is_url(path)) return local_->open(path, content);
  const std::lock_guard lock(mutex_);
  const auto place = place_of(path);
  const auto info = place ? place->tree.find(place->path) : std::nullopt;
  if (!place || !info) fail_missing(path);
  if (!info->is_file())
    fail(Code::io_error, {path.string()}, "it is a folder, where a file is needed");
  return place->tree.open(place->path, path.string(), *info);
}

void RemoteStore::fail_missing(const Path& path) const {
  if (!is_url(path)) local_->fail_missing(path);
  if (client_.environment().offline) fail_offline({path.string()});
  fail(Code::not_found, {path.string()}, "the repository lists no such file or folder as {}",
       quote(path.string()));
}

std::optional<RemoteStore::Place> RemoteStore::place_of(const Path& path) const {
  const std::string name = without_final_slash(path);
  for (const auto& [root, source] : roots_) {
    if (name == root) return Place{tree_of(*source, root), ""};
    if (std::holds_alternative<Revision>(source->where) && name.starts_with(root + "/"))
      return Place{tree_of(*source, root), name.substr(root.size() + 1)};
  }
  return std::nullopt;
}

Tree& RemoteStore::tree_of(Source& source, const std::string& name) const {
  if (source.tree) return *source.tree;
  if (source.failure) throw Error(*source.failure);  // Its retries are spent.
  try {
    const auto* revision = std::get_if<Revision>(&source.where);
    source.tree = revision ? open_repository(client_, name, *revision)
                           : open_single_file(client_, name, std::get<Url>(source.where));
    return *source.tree;
  } catch (const Error& error) {
    source.failure = error.finding();
    throw;
  }
}

}  // namespace unquant::remote
