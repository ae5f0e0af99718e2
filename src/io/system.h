// The conventions of system calls: descriptors, interruptions and errno.
#pragma once

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <utility>

#include "core/integers.h"

namespace unquant {

using Path = std::filesystem::path;

/// Of a new file, before the umask narrows them.
inline constexpr u32 usual_permissions = 0666;

/// Throws the `Error` for `errno`: "cannot <action>: <reason>".
[[noreturn]] void fail_errno(std::string_view action, const Path& path);

/// Repeats a system call for as long as a signal interrupts it.
auto retry(const auto& call) {
  while (true) {
    const auto result = call();
    if (result != -1 || errno != EINTR) return result;
  }
}

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  /// Not valid, with `errno` set, if the file cannot be opened.
  static Descriptor open(const Path& path, int flags, u32 permissions = usual_permissions);

  bool valid() const { return number_ >= 0; }
  int number() const { return number_; }

  /// False, with `errno` set, if closing reported a failed write.
  bool close();

 private:
  int number_;
};

}  // namespace unquant
