#include "storage/remote/remote_file.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/text.h"
#include "base/threads.h"

namespace unquant::remote {
namespace {

/// Below this size, a file may be sent whole for every range.
constexpr u64 small_file_bytes = 16 * MiB;

/// Why `now` cannot be taken for `before`; empty if it can.
std::string difference(const FileVersion& before, const FileVersion& now) {
  if (before.size != now.size) {
    return fmt::format("its size went from {} to {} bytes", with_commas(before.size),
                       with_commas(now.size));
  }
  if (!before.etag.empty() && !now.etag.empty())
    return before.etag == now.etag ? "" : "it has another ETag";
  if (before.last_modified.empty()) return before.etag.empty() ? "" : "it has lost its ETag";
  return before.last_modified == now.last_modified ? "" : "it has another Last-Modified";
}

[[noreturn]] void fail_other_version(const Subject& subject, std::string_view evidence) {
  give_up(Code::source_changed, subject,
          "{} changed on the server while it was being read: {}; run again once it is stable",
          subject.name, evidence);
}

}  // namespace

std::string RangeReceiver::range() const {
  return fmt::format("{}-{}", offset_, offset_ + out_.size() - 1);
}

void RangeReceiver::begin(const Response& response) {
  host_ = response.url.authority;
  end_ = offset_ + out_.size();
  if (!is_one_of(lowercase(response.header("content-encoding")), {"", "identity"}))
    fail_range_ignored("it compresses the file, although it was asked not to");

  if (response.status == 206) {
    const auto range = parse_content_range(response.header("content-range"));
    if (!range) fail_range_ignored("its Content-Range is missing, or gives no total size");
    if (range->first != offset_)
      fail_range_ignored(fmt::format("it sends from byte {}, not {}", range->first, offset_));
    check_version(response, range->total);
    position_ = offset_;
    end_ = std::min(end_, range->last + 1);
    return;
  }
  const std::optional<u64> length = parse_count(response.header("content-length"));
  check_whole_file_will_do(version_ ? version_->size : length.value_or(0));
  measuring_ = !length;
  if (length) check_version(response, *length);
}

bool RangeReceiver::take(std::string_view bytes) {
  const u64 first = std::max(position_, offset_);
  const u64 last = std::min(position_ + bytes.size(), end_);
  if (first < last) std::memcpy(&out_[first - offset_], &bytes[first - position_], last - first);
  position_ += bytes.size();
  if (!measuring_) return position_ <= end_;
  if (!version_) check_whole_file_will_do(position_);
  if (version_ && position_ > version_->size) fail_other_version(subject_, "it has grown");
  return true;
}

u64 RangeReceiver::finish(const Response& response) {
  if (response.status == 416) {  // The range starts past the end.
    if (version_) fail_other_version(subject_, "it has become shorter");
    if (is_one_of(response.header("content-range"), {"", "bytes */0"})) check_version(response, 0);
    return 0;
  }
  if (measuring_ && !response.succeeded()) return 0;
  if (measuring_) check_version(response, position_);
  return std::max(std::min(position_, end_), offset_) - offset_;
}

void RangeReceiver::check_whole_file_will_do(u64 size) const {
  if (size >= small_file_bytes && (offset_ > 0 || out_.size() < size))
    fail_range_ignored("it sends the whole file");
}

void RangeReceiver::check_version(const Response& response, u64 size) {
  FileVersion now{size, std::string(response.header("etag")),
                  std::string(response.header("last-modified"))};
  if (!version_) {
    version_ = std::move(now);
  } else if (const std::string evidence = difference(*version_, now); !evidence.empty()) {
    fail_other_version(subject_, evidence);
  }
}

void RangeReceiver::fail_range_ignored(std::string_view how) const {
  give_up(Code::network_error, subject_,
          "the server {} ignores Range for {}: {}; download the file, and give its path", host_,
          subject_.name, how);
}

namespace {

/// The first read of a file takes this much, which is most headers and configs whole.
constexpr u64 head_bytes = 64 * KiB;

/// The heads of further files are not kept, so that memory does not grow with the shards.
constexpr u64 most_heads = 512;
std::atomic<u64> heads_kept{0};

constexpr u64 longest_range = 16 * MiB;

/// A refused signed URL has probably expired, unless this many new ones are refused as well.
constexpr u64 most_renewals_in_vain = 2;

std::unique_lock<std::timed_mutex> lock_interruptibly(std::timed_mutex& mutex) {
  // ThreadSanitizer does not know the call that waits by the steady clock.
  while (!mutex.try_lock_until(std::chrono::system_clock::now() + poll_interval)) check_interrupt();
  return {mutex, std::adopt_lock};
}

class RemoteInput final : public Input {
 public:
  RemoteInput(std::shared_ptr<RemoteFile> file, const std::string& name, const FileInfo& info)
      : Input(name, info), file_(std::move(file)) {}

  void read(const Stripes& stripes, u8* out) const override {
    read_with_gaps(stripes, large_read_bytes, out, std::bind_front(&RemoteFile::read, file_.get()));
  }

  Medium medium() const override { return Medium::web; }
  void keep(u64 offset, u64 length) const override { file_->keep(offset, length); }
  void release(u64 /*offset*/, u64 /*length*/) const override {}
  void check_unchanged() const override { file_->check_unchanged(); }

 private:
  std::shared_ptr<RemoteFile> file_;
};

}  // namespace

RemoteFile::RemoteFile(Client& client, Subject subject, Url url, const ListedFile& listed)
    : client_(client),
      subject_(std::move(subject)),
      url_(std::move(url)),
      listed_(listed),
      version_(FileVersion{listed.size}) {}

RemoteFile::RemoteFile(Client& client, Subject subject, Url url)
    : client_(client), subject_(std::move(subject)), url_(std::move(url)), head_claimed_(true) {
  std::vector<u8> head(head_bytes);
  u64 received = 0;
  for (size_t retries = 0; !version_;) received = fetch_some(0, head, retries);
  head.resize(std::min(head_bytes, version().size));
  fetch(received, std::span(head).subspan(received));
  kept_.emplace(0, std::move(head));
}

void RemoteFile::read(u64 offset, std::span<u8> out) {
  if (offset + out.size() <= head_bytes && claim_room_for_head())
    keep(0, std::min(head_bytes, version().size));
  const u64 copied = copy_kept(offset, out);
  fetch(offset + copied, out.subspan(copied));
}

void RemoteFile::keep(u64 offset, u64 length) {
  std::vector<u8> bytes(length);
  const u64 copied = copy_kept(offset, bytes);
  if (copied == length) return;
  fetch(offset + copied, std::span(bytes).subspan(copied));
  const std::lock_guard lock(mutex_);
  kept_[offset] = std::move(bytes);
}

void RemoteFile::check_unchanged() const {
  const std::lock_guard lock(mutex_);
  if (loss_) throw Error(*loss_);
}

bool RemoteFile::claim_room_for_head() {
  const std::lock_guard lock(mutex_);
  return !std::exchange(head_claimed_, true) && heads_kept++ < most_heads;
}

/// Returns how much of the start of `out` it has filled.
u64 RemoteFile::copy_kept(u64 offset, std::span<u8> out) const {
  const std::lock_guard lock(mutex_);
  const auto after = kept_.upper_bound(offset);
  if (after == kept_.begin()) return 0;
  const auto& [start, bytes] = *std::prev(after);
  if (offset - start >= bytes.size()) return 0;
  const u64 count = std::min<u64>(out.size(), bytes.size() - (offset - start));
  std::copy_n(&bytes[offset - start], count, out.begin());
  return count;
}

void RemoteFile::fetch(u64 offset, std::span<u8> out) {
  try {
    size_t retries = 0;
    for (u64 done = 0; done < out.size();) {
      const u64 length = std::min<u64>(out.size() - done, longest_range);
      done += fetch_some(offset + done, out.subspan(done, length), retries);
    }
  } catch (const Error& error) {
    const Code code = error.finding().code;
    const std::lock_guard lock(mutex_);
    if (code == Code::source_changed || code == Code::not_found) loss_ = error.finding();
    throw;
  }
}

/// Makes one attempt, and backs off if it should be retried. Returns how many bytes it got.
u64 RemoteFile::fetch_some(u64 offset, std::span<u8> out, size_t& retries) {
  const Whereabouts place = locate();
  RangeReceiver receiver(subject_, version_, offset, out);
  const Request request{subject_, place.url, Method::get, receiver.range()};
  Response response = client_.send(request, receiver);
  const u64 received = receiver.finish(response);
  if (received > 0) {
    if (is_signed(response.url)) check_tag(response.header("etag"), response.url);
    retries = 0;
    note_served(place, response.url);
  }
  const bool is_empty = version_ && version_->size == 0;
  if (received == out.size() || is_empty || (received > 0 && response.succeeded())) return received;

  if (response.succeeded()) response.fault = "its answers are empty";
  if (response.is_worth_retrying()) {
    client_.back_off(subject_, response, retries);
  } else if ((response.status == 401 || response.status == 403) && is_signed(response.url)) {
    if (!renew(place)) fail_signature_refused(request, response, client_.environment());
  } else {
    fail_refused(request, response, client_.environment());
  }
  return received;
}

RemoteFile::Whereabouts RemoteFile::locate() {
  const auto lock = lock_interruptibly(locating_);
  // A URL that was signed in answer to a range may serve only that range, so once one has been
  // refused, a plain URL too is resolved with no range.
  if (!served_at_ && (subject_.revision || generation_ > 0)) {
    const Request request{subject_, url_, Method::head};
    Response response = client_.ask(request);
    const bool is_located = response.succeeded() || response.is_redirect();
    if (!is_located && subject_.revision) fail_refused(request, response, client_.environment());
    {
      const std::lock_guard guard(mutex_);
      announced_xet_id_ = response.header("x-xet-hash");
    }
    const std::string_view linked = response.header("x-linked-etag");
    check_tag(linked.empty() && !response.is_redirect() ? response.header("etag") : linked,
              response.url);
    if (is_located) served_at_ = std::move(response.url);
  }
  return {served_at_.value_or(url_), generation_};
}

/// Remembers the URL that served the bytes, so that later reads skip the redirects.
void RemoteFile::note_served(const Whereabouts& asked, const Url& by) {
  const auto lock = lock_interruptibly(locating_);
  renewals_in_vain_ = 0;
  if (asked.generation == generation_) served_at_ = by;
}

/// Whether another attempt is worth making. Many reads are refused at once, and count as one.
bool RemoteFile::renew(const Whereabouts& refused) {
  const auto lock = lock_interruptibly(locating_);
  if (refused.generation != generation_) return true;
  if (renewals_in_vain_ == most_renewals_in_vain) return false;
  ++renewals_in_vain_;
  ++generation_;
  served_at_.reset();
  return true;
}

/// A mirror may answer for a commit with a file that it holds from another. Servers make tags in
/// many ways, so one counts only if it has the form of the listed hash.
void RemoteFile::check_tag(std::string_view tag, const Url& served_at) const {
  if (tag.starts_with("W/")) tag.remove_prefix(2);
  std::string id = lowercase(tag);
  std::erase(id, '"');
  if (!is_hash(id) || !is_hash(listed_.content_id) || id.size() != listed_.content_id.size())
    return;
  const std::lock_guard lock(mutex_);
  if (is_one_of(id, {listed_.content_id, listed_.xet_id, announced_xet_id_}) ||
      (served_at.path.starts_with("/xet-bridge") && contains(served_at.path, id)))
    return;
  give_up(Code::source_changed, subject_,
          "{} has another version of {} than the commit lists: its ETag is {}, not {}",
          served_at.authority, subject_.name, id, listed_.content_id);
}

bool RemoteFile::is_signed(const Url& url) const {
  return subject_.revision ? url.origin() != url_.origin() : url.text != url_.text;
}

std::unique_ptr<Input> open_remote_input(std::shared_ptr<RemoteFile> file, const std::string& name,
                                         const FileInfo& info) {
  return std::make_unique<RemoteInput>(std::move(file), name, info);
}

}  // namespace unquant::remote
