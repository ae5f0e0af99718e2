// The checks between a server's answer and a decoder: a byte counts only if the answer shows that
// it is the byte that was asked for, of the same version of the file as all others.
#pragma once

#include "remote/client.h"

namespace unquant::remote {

/// What tells one version of a file from another.
struct FileVersion {
  u64 size = 0;
  /// These two are empty for a file on the Hub: its commit pins it, and its servers' tags differ.
  std::string etag{};
  std::string last_modified{};
};

class RangeReceiver final : public Receiver {
 public:
  /// Asks for `out.size()` bytes from `offset`. If `version` is empty, the answer sets it, and the
  /// range may pass the end of the file.
  RangeReceiver(const Subject& subject, std::optional<FileVersion>& version, u64 offset,
                std::span<u8> out)
      : subject_(subject), version_(version), offset_(offset), out_(out) {}

  std::string range() const;

  void begin(const Response& response) override;
  bool take(std::string_view bytes) override;

  /// How many bytes at the start of `out` are good, now that the exchange is over.
  u64 finish(const Response& response);

 private:
  void check_whole_file_will_do(u64 size) const;
  void check_version(const Response& response, u64 size);
  [[noreturn]] void fail_range_ignored(std::string_view how) const;

  const Subject& subject_;
  std::optional<FileVersion>& version_;
  u64 offset_;
  std::span<u8> out_;

  std::string host_;
  u64 position_ = 0;        // In the file, of the next byte to arrive.
  u64 end_ = 0;             // Of the bytes that are wanted from this answer.
  bool measuring_ = false;  // The answer is the whole file, and only its end will show its size.
};

}  // namespace unquant::remote
