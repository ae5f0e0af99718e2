// Positioned reads of a file that must not change meanwhile.
#pragma once

#include <algorithm>
#include <atomic>
#include <csignal>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "storage/files.h"

namespace unquant {

// Looking at part of a file in place, without dying if the file shrinks.

/// Only the thread that made it may read or destroy it. Its pages count as resident until then.
class Mapping {
 public:
  /// Installs the handler of SIGBUS that makes mappings safe. That is for a program to decide, and
  /// until one has, inputs are read and never mapped.
  static void catch_bus_errors();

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
  Mapping* next_;  // Each thread keeps its mappings in a list, for the signal handler.
};

/// `automatic` reads directly where that is faster: in bulk, from a disk, what is not cached.
enum class IoMethod : u8 { automatic, read, mmap, direct };

/// `count` runs of `length` bytes that start `stride` bytes apart.
struct Stripes {
  u64 offset;
  u64 length;
  u64 stride;
  u64 count;

  u64 bytes() const { return length * count; }

  /// From the first byte to the last, gaps included.
  u64 span() const { return count == 0 ? 0 : (count - 1) * stride + length; }

  /// The whole span, as one run.
  Stripes with_gaps() const { return {offset, span(), span(), 1}; }
};

/// For a file where a gap costs less to fetch than a round trip to skip it. Reads `stripes` back to
/// back into `out`, by calling `read_run` for about `most` bytes at a time, gaps included.
void read_with_gaps(const Stripes& stripes, u64 most, u8* out,
                    const std::function<void(u64 offset, std::span<u8> out)>& read_run);

/// Safe to use from any thread. Reads are whole, or throw `Error`.
class Input {
 public:
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  virtual ~Input() = default;

  const std::string& path() const { return path_; }

  /// As it was when first opened.
  const FileInfo& info() const { return info_; }
  u64 size() const { return info_.size; }

  /// Reads the stripes, back to back, into `out`.
  virtual void read(const Stripes& stripes, u8* out) const = 0;

  void read(u64 offset, std::span<u8> out) const {
    read({offset, out.size(), out.size(), 1}, out.data());
  }
  /// As `read`, but it leaves the bytes in the page cache, or takes them from there.
  virtual void read_cached(const Stripes& stripes, u8* out) const { read(stripes, out); }

  std::string read_text(u64 offset, u64 length) const;
  /// The first `most` bytes, or all of a shorter file.
  std::string read_start(u64 most) const { return read_text(0, std::min(size(), most)); }

  virtual Medium medium() const { return Medium::memory; }

  /// A hint that these few bytes will be read soon, perhaps in pieces. It may fetch them now.
  virtual void keep(u64 /*offset*/, u64 /*length*/) const {}

  /// A hint that these bytes will not be read again.
  virtual void release(u64 offset, u64 length) const = 0;

  /// Throws unless the path still leads to the file that was opened, unmodified.
  virtual void check_unchanged() const = 0;

  /// Only the Hub lists a hash for each file, and for other files the next two calls do nothing.
  enum class HashState : u8 { none, unknown, unchecked, checked };
  virtual HashState hash_state() const { return HashState::none; }

  /// Says that nearly all of the file is about to be read, so that it is hashed on the way. Up to
  /// `spare_bytes` of all such files together may be held back until their turn comes.
  virtual void expect_whole(u64 /*spare_bytes*/) const {}

  /// Reads what has not been hashed yet, and throws unless the whole has the listed hash.
  virtual void check_hash() const {}

 protected:
  Input(std::string path, FileInfo info) : path_(std::move(path)), info_(info) {}

  [[noreturn]] void fail_read_ended() const;

 private:
  std::string path_;
  FileInfo info_;
};

/// Opens the local file that `find_file` has described as `info`. Any number of these can exist at
/// once: they share a small pool of descriptors.
std::unique_ptr<Input> open_input(const Path& path, const std::optional<FileInfo>& info,
                                  IoMethod method = IoMethod::read);

}  // namespace unquant
