#include "progress_display.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "core/text.h"
#include "log.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

using Clock = std::chrono::steady_clock;

std::string status_text(u64 done, u64 total, double seconds) {
  const double rate = static_cast<double>(done) / seconds;
  const std::string left =
      done == 0 ? "?" : human_duration(static_cast<double>(total - done) / rate);
  return fmt::format("{} of {}, {}/s, {} left", human_bytes(done), human_bytes(total),
                     human_bytes(static_cast<u64>(rate)), left);
}

void draw_bar(double share, const std::string& status) {
  winsize window{};
  const size_t columns =
      ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0 ? window.ws_col : 80;
  const size_t width = std::min<size_t>(columns > 66 ? columns - 64 : 0, 40);
  const std::string filled(static_cast<size_t>(share * static_cast<double>(width)), '#');
  const std::string bar = width > 0 ? fmt::format("[{:-<{}}] ", filled, width) : "";
  const std::string line = fmt::format("{}{:3.0f}%  {}", bar, 100 * share, status);
  std::fprintf(stderr, "\r%s\x1b[K", line.substr(0, columns - 1).c_str());
}

void show(const std::stop_token& stop, const Progress& progress) {
  const bool terminal = is_terminal(stderr);
  const auto interval = std::chrono::milliseconds(terminal ? 200 : 30'000);
  auto start = Clock::now();
  u64 last = 0;
  bool drawn = false;

  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stopped.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
    const u64 total = progress.total;
    const u64 done = std::min<u64>(progress.done, total);
    if (total == 0 || done < std::exchange(last, done))
      start = Clock::now() - interval;  // A new pass.
    if (total == 0) continue;
    const double share = static_cast<double>(done) / static_cast<double>(total);
    const std::string status =
        status_text(done, total, std::chrono::duration<double>(Clock::now() - start).count());
    if (terminal) {
      draw_bar(share, status);
      drawn = true;
    } else {
      log_line(Severity::note, fmt::format("{:.0f}%: {}", 100 * share, status));
    }
  }
  if (drawn) std::fputs("\r\x1b[K", stderr);
}

}  // namespace

ProgressDisplay::ProgressDisplay(const Progress& progress, bool quiet) {
  if (!quiet) thread_ = std::jthread(show, std::cref(progress));
}

}  // namespace unquant::cli
