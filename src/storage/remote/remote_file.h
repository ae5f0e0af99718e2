// A file on a web server, read by ranges. It reads nothing ahead: its callers decide what to fetch,
// and from how many threads.
#pragma once

#include "storage/input.h"
#include "storage/remote/client.h"
#include "storage/remote/hub.h"

namespace unquant::remote {

// Every response is checked before its bytes reach a decoder: it must show that they are the range
// that was asked for, from the same version of the file as all earlier reads.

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
  u64 position_ = 0;        // The file offset of the next byte to arrive.
  u64 end_ = 0;             // The end of the bytes wanted from this answer.
  bool measuring_ = false;  // The answer is the whole file, and only its end will show its size.
};

class RemoteFile {
 public:
  /// A file of the Hub, whose size is listed. Nothing is asked until it is read.
  RemoteFile(Client& client, Subject subject, Url url, const ListedFile& listed);

  /// A file on any other server. Its start is fetched at once to learn its version.
  RemoteFile(Client& client, Subject subject, Url url);

  FileVersion version() const { return version_.value_or(FileVersion{}); }

  void read(u64 offset, std::span<u8> out);

  /// Fetches these bytes now, and serves later reads of them from memory.
  void keep(u64 offset, u64 length);

  /// Throws if any read has found the file changed or gone. It makes no request of its own.
  void check_unchanged() const;

 private:
  /// Where the bytes are served, which for a large file of the Hub is a URL that expires.
  struct Whereabouts {
    Url url;
    u64 generation = 0;  ///< How many earlier URLs were refused.
  };

  bool claim_room_for_head();
  u64 copy_kept(u64 offset, std::span<u8> out) const;
  void fetch(u64 offset, std::span<u8> out);
  u64 fetch_some(u64 offset, std::span<u8> out, size_t& retries);

  Whereabouts locate();
  void note_served(const Whereabouts& asked, const Url& by);
  bool renew(const Whereabouts& refused);
  bool is_signed(const Url& url) const;
  void check_tag(std::string_view tag, const Url& served_at) const;

  Client& client_;
  const Subject subject_;
  const Url url_;
  const ListedFile listed_;             // Empty unless it is a file of the Hub.
  std::optional<FileVersion> version_;  // Set for good by the constructor.

  std::timed_mutex locating_;  // Held while the Hub is asked, so that it is asked once.
  std::optional<Url> served_at_;
  u64 generation_ = 0;
  u64 renewals_in_vain_ = 0;

  mutable std::mutex mutex_;
  std::map<u64, std::vector<u8>> kept_;  // By offset.
  bool head_claimed_ = false;
  std::string announced_xet_id_;
  std::optional<Finding> loss_;  // Set once a read finds the file gone or changed.
};

std::unique_ptr<Input> open_remote_input(std::shared_ptr<RemoteFile> file, const std::string& name,
                                         const FileInfo& info);

}  // namespace unquant::remote
