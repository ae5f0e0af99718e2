#include "progress_display.h"

#include <fmt/chrono.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/text.h"
#include "log.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds tick(200);
constexpr std::chrono::seconds between_lines(30);

/// A shorter run is over before anyone could act, so its findings come once, in its report.
constexpr std::chrono::seconds long_run(1);

std::string status_text(u64 done, u64 total, double seconds) {
  const double rate = static_cast<double>(done) / seconds;
  const std::string left =
      done == 0 ? "?" : human_duration(static_cast<double>(total - done) / rate);
  return fmt::format("{} of {}, {}/s, {} left", human_bytes(done), human_bytes(total),
                     human_bytes(static_cast<u64>(rate)), left);
}

void draw_bar(double share, const std::string& status, size_t columns) {
  const size_t width = std::min<size_t>(columns > 66 ? columns - 64 : 0, 40);
  const std::string filled(static_cast<size_t>(share * static_cast<double>(width)), '#');
  const std::string bar = width > 0 ? fmt::format("[{:-<{}}] ", filled, width) : "";
  const std::string line = fmt::format("{}{:3.0f}%  {}", bar, 100 * share, status);
  std::fprintf(stderr, "\r%s\x1b[K", line.substr(0, columns - 1).c_str());
}

void log_status(double share, const std::string& status, const std::string& shard) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  log_line(Severity::note, fmt::format("{:%F %T}  {:.0f}%: {}{}", local, 100 * share, status,
                                       shard.empty() ? "" : ", at " + printable(shard)));
}

void show(const std::stop_token& stop, const Progress& progress, FindingsLog& log) {
  const auto begun = Clock::now();
  auto start = begun;
  auto next_line = begun + between_lines;
  u64 last = 0;
  bool drawn = false;
  const auto erase_bar = [&] {
    if (std::exchange(drawn, false)) std::fputs("\r\x1b[K", stderr);
  };

  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stopped.wait_for(lock, stop, tick, [&] { return stop.stop_requested(); })) {
    const auto now = Clock::now();
    erase_bar();
    if (now - begun >= long_run) log.catch_up();

    const u64 total = progress.total;
    const u64 done = std::min<u64>(progress.done, total);
    if (total == 0 || done < std::exchange(last, done)) start = now - tick;  // A new pass.
    if (total == 0) continue;
    const double share = static_cast<double>(done) / static_cast<double>(total);
    const std::string status =
        status_text(done, total, std::chrono::duration<double>(now - start).count());
    if (const auto columns = terminal_width(stderr)) {
      draw_bar(share, status, *columns);
      drawn = true;
    } else if (now >= next_line) {
      log_status(share, status, progress.shard());
      next_line = now + between_lines;
    }
  }
  erase_bar();
}

}  // namespace

ProgressDisplay::ProgressDisplay(const Progress& progress, FindingsLog& log, bool quiet) {
  if (!quiet) thread_ = std::jthread(show, std::cref(progress), std::ref(log));
}

}  // namespace unquant::cli
