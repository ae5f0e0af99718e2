#pragma once

#include <atomic>
#include <span>
#include <string_view>

#include "io/medium.h"

namespace unquant {

inline std::span<const u8> bytes_of(std::string_view text) {
  return {reinterpret_cast<const u8*>(text.data()), text.size()};
}

/// A new file that several threads fill at fixed offsets. It keeps little in the page cache.
class OutputFile {
 public:
  /// `durable` makes `finish` sync the data.
  OutputFile(Path path, Medium medium, bool durable, u32 permissions = usual_permissions);

  /// Reserves the file's space, and bypasses the page cache from now on, as far as the file system
  /// allows either. Every write but one that comes last, alone, must then be of whole sectors.
  void go_direct(u64 size);

  bool is_direct() const { return direct_; }

  void write(u64 offset, std::span<const u8> bytes);

  /// Closes the file. Only when this returns is the data known to be written.
  void finish();

 private:
  void write_all(u64 offset, std::span<const u8> bytes);
  void set_direct(bool direct);
  void write_behind();
  [[noreturn]] void fail_late() const;

  Path path_;
  Medium medium_;
  bool durable_;
  Descriptor file_;
  std::atomic<bool> direct_{false};
  std::atomic<u64> written_{0};
};

}  // namespace unquant
