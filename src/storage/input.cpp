#include "storage/input.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>

#include "base/buffer.h"
#include "base/finding.h"

namespace unquant {
namespace {

thread_local Mapping* latest_mapping = nullptr;
std::atomic<bool> catches_bus_errors = false;

/// Linux answers a fault by mapping all the cached pages of an aligned window of this size.
constexpr u64 fault_window = 64 * KiB;

/// Prefetching does not reach a page that is not yet mapped. MAP_POPULATE would map them too, but
/// it then looks each one up again, which costs more than these faults.
void fault_in(std::span<const u8> pages) {
  const volatile u8* bytes = pages.data();
  for (u64 at = 0; at < pages.size(); at += fault_window) static_cast<void>(bytes[at]);
  static_cast<void>(bytes[pages.size() - 1]);  // The pages need not start where a window does.
}

}  // namespace

void Mapping::catch_bus_errors() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  catches_bus_errors = sigaction(SIGBUS, &action, nullptr) == 0;
}

Mapping::Mapping(const Descriptor& file, const Path& path, u64 offset, u64 length)
    : skip_(offset % page_size()), next_(latest_mapping) {
  void* start = mmap(nullptr, skip_ + length, PROT_READ, MAP_SHARED, file.number(),
                     static_cast<off_t>(offset - skip_));
  if (start == MAP_FAILED) fail_errno("map it (--io read may work)", path);
  pages_ = {static_cast<u8*>(start), skip_ + length};
  latest_mapping = this;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  fault_in(pages_);
}

Mapping::~Mapping() {
  Mapping** link = &latest_mapping;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
  munmap(pages_.data(), pages_.size());
}

void Mapping::on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  for (Mapping* mapping = latest_mapping; mapping; mapping = mapping->next_) {
    const std::span<u8> pages = mapping->pages_;
    const auto* address = static_cast<const u8*>(info->si_addr);
    if (address < pages.data() || address >= pages.data() + pages.size()) continue;
    mapping->intact_ = false;
    if (mmap(pages.data(), pages.size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
             0) != MAP_FAILED)
      return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

namespace {

using SharedDescriptor = std::shared_ptr<const Descriptor>;

/// Keeps the most recently used descriptors open.
class DescriptorPool {
 public:
  struct Key {
    const Input* owner;
    bool direct;

    bool operator==(const Key&) const = default;
  };

  SharedDescriptor find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->descriptor;
  }

  void insert(const Key& key, SharedDescriptor descriptor) {
    const std::lock_guard lock(mutex_);
    entries_.push_front({key, std::move(descriptor)});
    if (entries_.size() > capacity) entries_.pop_back();
  }

  void erase(const Input* owner) {
    const std::lock_guard lock(mutex_);
    entries_.remove_if([&](const Entry& entry) { return entry.key.owner == owner; });
  }

 private:
  struct Entry {
    Key key;
    SharedDescriptor descriptor;
  };

  static constexpr size_t capacity = 48;  // Leaves room for the workers under `ulimit -n 256`.
  std::mutex mutex_;
  std::list<Entry> entries_;
};

DescriptorPool open_descriptors;

/// Cuts `stripes` into windows that each span at most `most` bytes of the file, and calls
/// `visit(window, out)` with the address at which that window's bytes belong.
void for_each_window(const Stripes& stripes, u64 most, u8* out, const auto& visit) {
  if (stripes.length > most) {
    for (u64 i = 0; i < stripes.count; ++i) {
      for (u64 done = 0; done < stripes.length; done += most) {
        const u64 length = std::min(most, stripes.length - done);
        visit(Stripes{stripes.offset + i * stripes.stride + done, length, length, 1},
              out + i * stripes.length + done);
      }
    }
    return;
  }
  const u64 per_window = 1 + (most - stripes.length) / stripes.stride;
  for (u64 i = 0; i < stripes.count; i += per_window) {
    visit(Stripes{stripes.offset + i * stripes.stride, stripes.length, stripes.stride,
                  std::min(per_window, stripes.count - i)},
          out + i * stripes.length);
  }
}

/// Copies stripes, of which the first is at `from`, back to back.
void gather(const u8* from, const Stripes& stripes, u8* out) {
  for (u64 i = 0; i < stripes.count; ++i)
    std::memcpy(out + i * stripes.length, from + i * stripes.stride, stripes.length);
}

ssize_t read_some(const Descriptor& file, u64 offset, std::span<u8> out) {
  return retry(
      [&] { return pread(file.number(), out.data(), out.size(), static_cast<off_t>(offset)); });
}

class LocalFile final : public Input {
 public:
  LocalFile(const Path& path, const FileInfo& info, IoMethod method)
      : Input(path.string(), info), method_(method) {}
  ~LocalFile() override { open_descriptors.erase(this); }

  void read(const Stripes& stripes, u8* out) const override {
    const u64 total = stripes.bytes();
    const u64 done = stripes.span() == total ? read_sectors(stripes.offset, {out, total}) : 0;
    if (done > 0) return Input::read(stripes.offset + done, {out + done, total - done});
    read_cached(stripes, out);
  }

  void read_cached(const Stripes& wanted, u8* out) const override {
    const u64 total = wanted.bytes();
    if (total == 0) return;
    const Stripes stripes = wanted.span() == total ? wanted.with_gaps() : wanted;
    const SharedDescriptor file = descriptor(method_ == IoMethod::direct);
    if (!file) fail(Code::io_error, {path()}, "its file system has no direct I/O; use --io read");

    if (method_ == IoMethod::mmap && catches_bus_errors) {
      for_each_window(stripes, mapped_window, out, [&](const Stripes& window, u8* to) {
        const Mapping mapping(*file, path(), window.offset, window.span());
        gather(mapping.data(), window, to);
        if (!mapping.intact()) fail_read_ended();
      });
    } else if (method_ == IoMethod::direct || reads_through_gaps(stripes)) {
      for_each_window(stripes, bounce_window, out,
                      [&](const Stripes& window, u8* to) { read_and_gather(*file, window, to); });
    } else {
      for (u64 i = 0; i < stripes.count; ++i) {
        read_at_least(*file, stripes.offset + i * stripes.stride,
                      {out + i * stripes.length, stripes.length}, stripes.length);
      }
    }
  }

  Medium medium() const override {
    const std::lock_guard lock(mutex_);
    if (!medium_) {
      const Medium medium = medium_of(path());
      const bool cached = medium == Medium::disk && method_ != IoMethod::direct &&
                          (size() < least_direct_bytes || is_cached(*descriptor(false), size()));
      medium_ = cached ? Medium::memory : medium;
    }
    return *medium_;
  }

  void release(u64 offset, u64 length) const override {
    posix_fadvise(descriptor(false)->number(), static_cast<off_t>(offset),
                  static_cast<off_t>(length), POSIX_FADV_DONTNEED);
  }

  void check_unchanged() const override {
    if (find_file(path()) != info()) fail_changed();
  }

 private:
  // Copying a gap this small costs less than a system call to skip it.
  static constexpr u64 cheap_gap = 2 * KiB;
  static constexpr u64 bounce_window = 512 * KiB;  // Stays in the second-level cache.
  static constexpr u64 mapped_window = 2 * MiB;    // Mapped pages count as resident.

  /// Null if it is to be `direct`, and the file system refuses that.
  SharedDescriptor descriptor(bool direct) const {
    if (SharedDescriptor open = open_descriptors.find({this, direct})) return open;
    Descriptor file = Descriptor::open(path(), O_RDONLY | (direct ? O_DIRECT : 0));
    if (!file.valid()) {
      if (errno == ENOENT) fail_changed();
      if (errno == EINVAL && direct) return nullptr;
      fail_errno("open it", path());
    }
    if (describe_open_file(file, path()) != info()) fail_changed();
    auto shared = std::make_shared<const Descriptor>(std::move(file));
    open_descriptors.insert({this, direct}, shared);
    return shared;
  }

  bool reads_through_gaps(const Stripes& stripes) const {
    const u64 gap = stripes.stride - stripes.length;
    return stripes.count > 1 && (gap <= cheap_gap || (gap < bounce_window && is_far(medium())));
  }

  /// Reads past the page cache if that suits. Returns how many bytes, which may be none; whatever
  /// kept it from reading more is met again by a plain read.
  u64 read_sectors(u64 offset, std::span<u8> out) const {
    const bool aligned = (offset | reinterpret_cast<uintptr_t>(out.data())) % sector_bytes == 0;
    if (!aligned || out.size() < least_direct_bytes || direct_refused_) return 0;
    if (method_ != IoMethod::direct && (method_ != IoMethod::automatic || medium() != Medium::disk))
      return 0;
    const SharedDescriptor file = descriptor(true);
    const std::span<u8> sectors = out.first(round_down(out.size(), sector_bytes));
    const ssize_t got = file ? read_some(*file, offset, sectors) : -1;
    if (got >= 0) return static_cast<u64>(got);
    if (file && errno != EINVAL) fail_errno("read it", path());
    direct_refused_ = true;
    return 0;
  }

  void read_at_least(const Descriptor& file, u64 offset, std::span<u8> out, u64 needed) const {
    for (u64 done = 0; done < needed;) {
      const ssize_t got = read_some(file, offset + done, out.subspan(done));
      if (got < 0) fail_errno("read it", path());
      if (got == 0) fail_read_ended();
      done += static_cast<u64>(got);
      if (method_ == IoMethod::direct && done < needed && done % sector_bytes != 0)
        fail_read_ended();
    }
  }

  /// Reads whole sectors, gaps included, then picks the stripes out.
  void read_and_gather(const Descriptor& file, const Stripes& window, u8* out) const {
    thread_local Buffer bounce;
    const u64 skip = window.offset % sector_bytes;
    const u64 needed = skip + window.span();
    const u64 size = round_up(needed, sector_bytes);
    read_at_least(file, window.offset - skip, {bounce.reserve(size), size}, needed);
    gather(bounce.data() + skip, window, out);
  }

  [[noreturn]] void fail_changed() const {
    fail(Code::source_changed, {path()},
         "the file changed while it was being read; wait until whatever writes it has finished");
  }

  IoMethod method_;
  mutable std::mutex mutex_;
  mutable std::optional<Medium> medium_;
  mutable std::atomic<bool> direct_refused_{false};
};

}  // namespace

void read_with_gaps(const Stripes& stripes, u64 most, u8* out,
                    const std::function<void(u64, std::span<u8>)>& read_run) {
  if (stripes.bytes() == 0) return;
  if (stripes.span() == stripes.bytes()) return read_run(stripes.offset, {out, stripes.bytes()});
  std::vector<u8> run;
  for_each_window(stripes, std::max(most, stripes.length), out, [&](const Stripes& window, u8* to) {
    if (window.count == 1) return read_run(window.offset, {to, window.length});
    run.resize(window.span());
    read_run(window.offset, run);
    gather(run.data(), window, to);
  });
}

std::string Input::read_text(u64 offset, u64 length) const {
  constexpr u64 padding = 64;  // Without it, the JSON parser would copy the text.
  std::string text;
  text.reserve(length + padding);
  prefer_huge_pages(text.data(), length);
  text.resize(length);
  read(offset, {reinterpret_cast<u8*>(text.data()), text.size()});
  return text;
}

void Input::fail_read_ended() const {
  check_unchanged();
  fail(Code::io_error, {path()}, "cannot read it: the data ends before its stated size");
}

std::unique_ptr<Input> open_input(const Path& path, const std::optional<FileInfo>& info,
                                  IoMethod method) {
  if (!info) fail(Code::not_found, {path.string()}, "no such file");
  if (!info->is_file()) {
    fail(Code::io_error, {path.string()}, "not a regular file; a pipe or folder cannot be read");
  }
  return std::make_unique<LocalFile>(path, *info, method);
}

}  // namespace unquant
