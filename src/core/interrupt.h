// Stopping on request. Long loops poll; nothing is torn down from inside a signal handler.
#pragma once

namespace unquant {

/// Makes SIGINT, SIGTERM and SIGHUP ask for a stop. A second SIGINT ends the process at once.
void catch_stop_signals();

/// From now on they end the process at once.
void release_stop_signals();

/// The signal that asked for a stop, or 0.
int stop_signal();

/// Throws `Error` if a stop was asked for.
void check_interrupt();

}  // namespace unquant
