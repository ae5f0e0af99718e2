// The program's signal handlers. The library has none, so that it can live in another's process.
#pragma once

#include <stop_token>

namespace unquant::cli {

/// Makes SIGINT, SIGTERM and SIGHUP stop the returned token. A second SIGINT ends the process at
/// once. Also lets the library map its inputs, by passing SIGBUS on to it.
std::stop_token catch_signals();

/// From now on those three end the process at once.
void release_stop_signals();

/// The signal that asked for a stop, or 0.
int stop_signal();

}  // namespace unquant::cli
