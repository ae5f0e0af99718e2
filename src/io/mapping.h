// Looking at part of a file in place, without dying if the file shrinks.
#pragma once

#include <atomic>
#include <csignal>
#include <span>

#include "io/files.h"

namespace unquant {

/// Only the thread that made it may read or destroy it. Its pages count as resident until then.
class Mapping {
 public:
  /// `length` is not zero.
  Mapping(const Descriptor& file, const Path& path, u64 offset, u64 length);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  const u8* data() const { return pages_.data() + skip_; }

  /// False once a page was beyond the file's end or could not be read. From then on, where a plain
  /// mapping would raise SIGBUS, this one holds zeros.
  bool intact() const { return intact_; }

 private:
  static void on_bus_error(int signal, siginfo_t* info, void* context);

  u64 skip_;
  std::span<u8> pages_;
  std::atomic<bool> intact_ = true;
  Mapping* next_;  // Of this thread's.
};

}  // namespace unquant
