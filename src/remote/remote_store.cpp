#include "remote/remote_store.h"

#include <algorithm>

#include "core/text.h"
#include "io/locator.h"
#include "remote/refusals.h"

namespace unquant::remote {
namespace {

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
