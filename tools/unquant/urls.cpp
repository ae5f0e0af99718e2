#include "urls.h"

#include "io/locator.h"
#include "log.h"
#include "remote/remote_store.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

remote::Listeners log_listeners(Command command) {
  const auto note = [](std::string_view line) {
    // On a terminal it takes the place of the progress bar, which is then drawn below it.
    log_line(Severity::note, fmt::format("{}{}", is_terminal(stderr) ? "\r\x1b[K" : "", line));
  };
  remote::Listeners listeners{log_detail, note};
  // The log of a conversion is the only record of which commit it was made from.
  if (writes_checkpoint(command)) listeners.pinned = note;
  return listeners;
}

}  // namespace

void admit_urls(Settings& settings) {
  if (writes_checkpoint(settings.command) && is_url(settings.paths[1])) {
    fail(Code::usage, {},
         "DEST cannot be a URL; give a folder, which may be on a bucket's mount, and upload that");
  }
  SourceOptions& source = settings.options.model.source;
  std::shared_ptr<remote::RemoteStore> store;
  const auto admit = [&](auto& path) {
    if (!is_url(path)) return;
    if (!store) {
      source.store = store = std::make_shared<remote::RemoteStore>(
          open_local_store(source.io), remote::read_environment(), log_listeners(settings.command));
    }
    path = store->admit(path);
  };
  for (std::string& path : settings.paths) admit(path);
  for (Path& path : source.scales_from) admit(path);
  for (Path& path : settings.options.adapters) admit(path);
  if (source.like) admit(*source.like);
  if (source.config) admit(*source.config);
  if (settings.reference) admit(*settings.reference);
}

}  // namespace unquant::cli
