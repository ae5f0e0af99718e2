// One request and its answer, through libcurl, on a connection that is kept for the next.
#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "storage/files.h"
#include "storage/remote/response.h"
#include "storage/remote/url.h"

namespace unquant::remote {

// The settings that the environment holds, read as huggingface_hub reads them.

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

/// How soon a transfer or a wait notices a signal.
inline constexpr std::chrono::milliseconds poll_interval{50};

/// Takes the body of a 200 or a 206 as it arrives. Either function may throw.
class Receiver {
 public:
  virtual ~Receiver() = default;

  /// Called first, with the headers, even if no body follows.
  virtual void begin(const Response& response) = 0;

  /// Returns false to hang up.
  virtual bool take(std::string_view bytes) = 0;
};

enum class Method : u8 { get, head };

/// For one thread at a time. It follows no redirect, and retries nothing.
class Connection {
 public:
  /// One to the Hub, and one to where its files are stored.
  static constexpr long most_sockets = 2;

  explicit Connection(const Environment& environment);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  /// A failure of the network is part of the response. This throws only what `receiver` and
  /// `check_interrupt` do.
  Response exchange(Method method, const Url& url, std::span<const std::string> headers,
                    Receiver& receiver);

 private:
  struct Handles;

  std::unique_ptr<Handles> handles_;
  Seconds patience_;
};

}  // namespace unquant::remote
