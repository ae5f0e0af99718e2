// The URLs among the arguments.
#pragma once

#include "settings.h"

namespace unquant::cli {

/// Replaces each by a name that is safe to print, and gives `settings` a store that reads them.
void admit_urls(Settings& settings);

}  // namespace unquant::cli
