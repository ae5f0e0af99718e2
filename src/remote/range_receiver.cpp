#include "remote/range_receiver.h"

#include <algorithm>
#include <cstring>

#include "core/text.h"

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

}  // namespace unquant::remote
