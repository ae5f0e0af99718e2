// The URLs among the arguments.
#pragma once

#include "settings.h"
#include "storage/remote/client.h"

namespace unquant::cli {

/// Replaces each by a name that is safe to print, and gives `settings` a store that reads them.
void admit_urls(Settings& settings, const remote::Listeners& listeners);

}  // namespace unquant::cli
