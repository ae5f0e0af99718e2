// The settings that the environment holds, read as huggingface_hub reads them.
#pragma once

#include <chrono>

#include "io/system.h"
#include "remote/url.h"

namespace unquant::remote {

using Seconds = std::chrono::duration<double>;

struct Environment {
  Url endpoint;
  std::string token;         ///< Empty if there is none.
  std::string token_source;  ///< The variable or the file, for messages.
  Path cache;
  bool offline = false;
  Seconds patience{30};  ///< The silence that fails an attempt. Mirrors start slowly.
  std::string certificate_file;
  std::string certificate_folder;
};

/// Throws a usage `Error` if a setting makes no sense.
Environment read_environment();

}  // namespace unquant::remote
