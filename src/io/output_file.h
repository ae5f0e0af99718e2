#pragma once

#include <atomic>
#include <span>
#include <string_view>

#include "core/integers.h"
#include "io/system.h"

namespace unquant {

inline std::span<const u8> bytes_of(std::string_view text) {
  return {reinterpret_cast<const u8*>(text.data()), text.size()};
}

/// A new file that several threads fill at fixed offsets. It keeps little in the page cache.
class OutputFile {
 public:
  /// `durable` makes `finish` sync the data.
  OutputFile(Path path, bool durable);

  void write(u64 offset, std::span<const u8> bytes);

  /// Closes the file. Only when this returns is the data known to be written.
  void finish();

 private:
  void write_behind();
  [[noreturn]] void fail_late() const;

  Path path_;
  bool durable_;
  Descriptor file_;
  std::atomic<u64> written_{0};
};

}  // namespace unquant
