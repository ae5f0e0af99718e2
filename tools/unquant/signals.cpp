#include "signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "storage/input.h"

namespace unquant::cli {
namespace {

std::atomic<int> received{0};
std::atomic<bool> released{false};
std::stop_source stop_source;

void note_signal(int signal) {
  const bool insists = received.exchange(signal) == SIGINT && signal == SIGINT;
  if (insists || released) _exit(128 + signal);
  stop_source.request_stop();
}

}  // namespace

std::stop_token catch_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
  Mapping::catch_bus_errors();
  return stop_source.get_token();
}

void release_stop_signals() { released = true; }

int stop_signal() { return received; }

}  // namespace unquant::cli
