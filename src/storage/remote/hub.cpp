#include "storage/remote/hub.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <climits>

#include "base/json.h"
#include "base/json_document.h"
#include "base/text.h"

namespace unquant::remote {
namespace {

using simdjson::SUCCESS;

constexpr size_t most_pages = 10'000;  // Of 1,000 entries each.

/// Appends `path` to the endpoint, which may have a path of its own.
Url below_endpoint(const Url& endpoint, const std::string& path) {
  const std::string top = endpoint.path.substr(0, endpoint.path.find_last_not_of('/') + 1);
  std::optional<Url> url = endpoint.follow(top + path);
  if (!url) fail(Code::usage, {}, "HF_ENDPOINT and {} do not make a valid URL", quote(path));
  return std::move(*url);
}

Response get_answer(Client& client, const Request& request) {
  Response response = client.ask(request);
  if (!response.succeeded()) fail_refused(request, response, client.environment());
  return response;
}

[[noreturn]] void fail_not_hub(const Subject& repository, std::string_view host,
                               std::string_view fault) {
  give_up(Code::network_error, repository,
          "what {} says of {} is not the Hub's JSON: {}; check HF_ENDPOINT and any proxy", host,
          repository.name, fault);
}

JsonDocument parse_answer(std::string text, const Subject& repository, std::string_view host) {
  try {
    return {std::move(text), JsonSyntax::strict, repository.name, Code::network_error};
  } catch (const Error&) {
    fail_not_hub(repository, host, "it does not parse");
  }
}

std::optional<ListedFile> read_listed_file(simdjson::dom::element entry) {
  ListedFile file;
  std::string_view id;
  // Beside Git LFS's hash of the bytes, `oid` is only that of the pointer to them.
  file.in_lfs = entry["lfs"]["oid"].get(id) == SUCCESS;
  if (entry["size"].get(file.size) != SUCCESS || (!file.in_lfs && entry["oid"].get(id) != SUCCESS))
    return std::nullopt;
  file.content_id = lowercase(id);
  if (entry["xetHash"].get(id) == SUCCESS) file.xet_id = id;
  return file;
}

bool has_file_as_folder(const Listing& listing) {
  return std::ranges::any_of(listing, [&](const auto& entry) {
    const auto inside = listing.lower_bound(entry.first + "/");
    return inside != listing.end() && inside->first.starts_with(entry.first + "/");
  });
}

}  // namespace

bool is_plain_path(std::string_view path) {
  const auto is_special = [](std::string_view part) { return is_one_of(part, {"", ".", ".."}); };
  return path.size() < PATH_MAX && path.find('\0') == std::string_view::npos &&
         std::ranges::none_of(split(path, '/'), is_special);
}

bool is_hash(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         std::ranges::all_of(text, [](unsigned char c) { return std::isxdigit(c) != 0; });
}

std::string pin_commit(Client& client, const Subject& repository, const Revision& revision) {
  const std::string path =
      fmt::format("/api/models/{}/revision/{}", revision.repository, escape(revision.name));
  Response response =
      get_answer(client, {repository, below_endpoint(client.environment().endpoint, path)});
  const auto answer = parse_answer(std::move(response.body), repository, response.url.authority);
  std::string_view commit;
  if (answer.root()["sha"].get(commit) != SUCCESS || !is_hash(commit))
    fail_not_hub(repository, response.url.authority, "it has no commit as its 'sha'");
  return std::string(commit);
}

Listing list_files(Client& client, const Subject& repository, const Revision& revision,
                   const std::string& commit) {
  Listing listing;
  std::set<std::string> pages;
  Url page = below_endpoint(
      client.environment().endpoint,
      fmt::format("/api/models/{}/tree/{}?recursive=true", revision.repository, commit));
  while (pages.insert(page.text).second && pages.size() <= most_pages) {
    Response response = get_answer(client, {repository, page});
    add_listing_page(std::move(response.body), repository, response.url.authority, listing);
    if (const auto next = response.next_page()) {
      page = follow_safely(repository, response.url, *next);
      continue;
    }
    if (has_file_as_folder(listing))
      fail_not_hub(repository, page.authority, "one path is both a file and a folder");
    return listing;
  }
  give_up(Code::network_error, repository, "the listing of {} from {} has no end: {}",
          repository.name, page.authority,
          pages.size() > most_pages ? "it is over the limit of 10,000 pages"
                                    : "a page is linked twice");
}

void add_listing_page(std::string text, const Subject& repository, std::string_view host,
                      Listing& listing) {
  const auto page = parse_answer(std::move(text), repository, host);
  simdjson::dom::array entries;
  if (page.root().get(entries) != SUCCESS)
    fail_not_hub(repository, host, "its listing is not an array");
  for (const simdjson::dom::element entry : entries) {
    std::string_view type;
    std::string_view path;
    if (entry["type"].get(type) != SUCCESS || entry["path"].get(path) != SUCCESS)
      fail_not_hub(repository, host, "an entry has no type or no path");
    if (!is_plain_path(path)) {
      give_up(Code::unsafe_path, repository,
              "{} lists the path {}, which is not a plain path inside it, so nothing is read",
              repository.name, quote(path));
    }
    if (type == "directory") continue;
    const std::optional<ListedFile> file = read_listed_file(entry);
    if (type != "file" || !file)
      fail_not_hub(repository, host, quote(path) + " is not a file with a size and an oid");
    if (listing.emplace(path, *file).first->second != *file)
      fail_not_hub(repository, host, quote(path) + " is listed as two different files");
  }
}

Url file_url(const Url& endpoint, const Revision& revision, const std::string& commit,
             const std::string& path) {
  return below_endpoint(
      endpoint, fmt::format("/{}/resolve/{}/{}", revision.repository, commit, escape_path(path)));
}

namespace {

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

}  // namespace unquant::remote
