#include "urls.h"

#include "base/text.h"
#include "storage/files.h"
#include "storage/remote/remote_store.h"
#include "storage/remote/url.h"

namespace unquant::cli {
namespace {

/// Mends a URL that came with white space around it, or through Python's pathlib, which leaves one
/// slash of the two. Taken for a path, it would be printed with its secrets.
std::string mended(const std::string& argument) {
  std::string text(trimmed(argument));
  if (!is_url(argument) && name_exists(argument)) return argument;
  for (const std::string_view start : {"http:/", "https:/", "hf:/"}) {
    if (lowercase(text).starts_with(start) && !is_url(text)) text.insert(start.size(), 1, '/');
  }
  if (is_url(text)) return text;
  if (contains_any(lowercase(text), {"http:/", "https:/"})) {
    fail(Code::usage, {},
         "an argument holds a URL, but does not start with it; remove the quotes or other text "
         "before it");
  }
  return argument;
}

/// A URL that has lost its scheme is a missing path, whose query must not be printed either.
void refuse_if_query(const std::string& path) {
  const size_t query = path.find('?');
  if (query == std::string::npos || path.find('=', query) == std::string::npos || name_exists(path))
    return;
  fail(Code::not_found, {path.substr(0, query + 1) + "..."},
       "no such file or folder; a URL starts with https://");
}

}  // namespace

void admit_urls(Settings& settings, const remote::Listeners& listeners) {
  if (writes_checkpoint(settings.command) && is_url(mended(settings.paths[1]))) {
    fail(Code::usage, {},
         "DEST cannot be a URL; give a folder, which may be on a bucket's mount, and upload that");
  }
  SourceOptions& source = settings.options.model.source;
  std::shared_ptr<remote::RemoteStore> store;
  const auto admit = [&](auto& path) {
    path = mended(path);
    if (!is_url(path)) return refuse_if_query(path);
    if (!store) {
      source.store = store = std::make_shared<remote::RemoteStore>(
          open_local_store(source.io), remote::read_environment(), listeners);
    }
    path = store->admit(path);
  };
  const size_t sources = writes_checkpoint(settings.command) ? 1 : settings.paths.size();
  for (std::string& path : std::span(settings.paths).first(sources)) admit(path);
  for (Path& path : source.scales_from) admit(path);
  for (AdapterChoice& adapter : settings.options.adapters) admit(adapter.path);
  if (source.like) admit(*source.like);
  if (source.config) admit(*source.config);
  if (settings.reference) admit(*settings.reference);
}

}  // namespace unquant::cli
