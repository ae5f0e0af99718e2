#include "storage/remote/content_check.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

#include "base/threads.h"

namespace unquant::remote {
namespace {

/// Each thread that helps to close a gap holds one range of this size.
constexpr u64 gap_range_bytes = 2 * MiB;

/// By how much the reads beyond a gap must outweigh those before it. The first reads of a run may
/// well be of scales.
constexpr u64 deciding_lead = 8 * MiB;

std::atomic<u64> bytes_set_aside{0};  // For all files together.

}  // namespace

class ContentCheck {
 public:
  ContentCheck(std::string name, ListedFile listed)
      : name_(std::move(name)), listed_(std::move(listed)) {
    if (!is_hash(listed_.content_id)) state_ = Input::HashState::unknown;
  }

  ContentCheck(const ContentCheck&) = delete;
  ContentCheck& operator=(const ContentCheck&) = delete;

  ~ContentCheck() {
    for (const auto& [offset, range] : ranges_) bytes_set_aside -= range.aside.size();
  }

  Input::HashState state() const { return state_; }

  void expect_whole(u64 spare_bytes) {
    const Lock lock(mutex_);
    spare_bytes_ = spare_bytes;
  }

  void read(const Input& file, u64 offset, std::span<u8> out) {
    if (state_ == Input::HashState::unknown) return file.read(offset, out);
    Lock lock(mutex_);
    read(file, offset, out, true, lock);
    if (failure_) throw Error(*failure_);
  }

  void finish(const Input& file) {
    if (state_ != Input::HashState::unchecked) return;
    Lock lock(mutex_);
    spare_bytes_ = spare_bytes_.value_or(0);
    const u64 ranges = ceil_div(find_gaps(listed_.size).total, gap_range_bytes);
    lock.unlock();
    const u64 threads = is_far(file.medium()) ? std::clamp<u64>(ranges, 1, far_readers) : 1;
    for_each_in_parallel(threads, threads, [&](u64) {
      Lock own(mutex_);
      while (position_ < listed_.size) close_gap_or_wait(file, find_gaps(listed_.size), own);
    });
    lock.lock();
    if (failure_) throw Error(*failure_);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// A range that awaits hashing: a thread is reading or holding it, or it has been copied aside.
  struct Range {
    u64 end;
    std::vector<u8> aside{};
  };
  using Ranges = std::multimap<u64, Range>;

  struct Gaps {
    u64 first = 0;
    u64 first_length = 0;
    u64 total = 0;
  };

  /// The bytes before `limit` that are neither hashed nor in any range.
  Gaps find_gaps(u64 limit) const {
    Gaps gaps;
    u64 covered = position_;
    const auto reach = [&](u64 offset) {
      if (offset <= covered) return;
      if (gaps.total == 0) gaps = {covered, offset - covered};
      gaps.total += offset - covered;
    };
    for (auto range = ranges_.begin(); range != ranges_.end() && range->first < limit; ++range) {
      reach(range->first);
      covered = std::max(covered, range->second.end);
    }
    reach(limit);
    return gaps;
  }

  void read(const Input& file, u64 offset, std::span<u8> out, bool is_for_caller, Lock& lock) {
    const auto range = ranges_.emplace(offset, Range{offset + out.size()});
    const auto leave = [&] {
      if (!lock) lock.lock();
      if (range->second.aside.empty()) ranges_.erase(range);
      ++changes_;
      changed_.notify_all();
    };
    try {
      lock.unlock();
      file.read(offset, out);
      lock.lock();
      take_turn(file, *range, out, is_for_caller, lock);
    } catch (...) {
      leave();
      throw;
    }
    leave();
  }

  void take_turn(const Input& file, Ranges::value_type& entry, std::span<const u8> bytes,
                 bool is_for_caller, Lock& lock) {
    auto& [offset, range] = entry;
    while (range.end > position_) {
      const Gaps gaps = find_gaps(offset);
      const bool is_near = gaps.total <= 4 * bytes.size() + MiB;
      if (std::exchange(is_for_caller, false))
        (is_near ? bytes_near_ : bytes_beyond_) += bytes.size();
      if (offset <= position_ && !hashing_) return hash_from(file, offset, bytes, lock);
      if (!spare_bytes_) return;

      // Half of the room is kept for ranges whose turn is about to come.
      if (bytes_set_aside + bytes.size() <= *spare_bytes_ / (is_near ? 1 : 2)) {
        range.aside.assign(bytes.begin(), bytes.end());
        bytes_set_aside += bytes.size();
        return;
      }
      if (!is_near && bytes_beyond_ < bytes_near_ + deciding_lead) return;
      close_gap_or_wait(file, gaps, lock);
    }
  }

  void close_gap_or_wait(const Input& file, const Gaps& gaps, Lock& lock) {
    if (gaps.total == 0)
      return wait_until(changed_, lock, [this, seen = changes_] { return changes_ != seen; });
    std::vector<u8> bytes(std::min(gaps.first_length, gap_range_bytes));
    read(file, gaps.first, bytes, false, lock);
  }

  /// Hashes these bytes, whose turn it is, and then all that was waiting aside for them.
  void hash_from(const Input& file, u64 offset, std::span<const u8> bytes, Lock& lock) {
    if (!context_) start();
    hashing_ = true;
    const auto advance = [&](u64 begin, std::span<const u8> next) {
      next = next.subspan(std::min<u64>(position_ - begin, next.size()));
      lock.unlock();
      EVP_DigestUpdate(context_.get(), next.data(), next.size());
      lock.lock();
      position_ += next.size();
    };
    advance(offset, bytes);
    for (auto range = ranges_.begin(); range != ranges_.end() && range->first <= position_;) {
      const std::vector<u8>& aside = range->second.aside;
      if (aside.empty()) {
        ++range;
        continue;
      }
      advance(range->first, aside);
      bytes_set_aside -= aside.size();
      ranges_.erase(range);
      range = ranges_.begin();
    }
    hashing_ = false;
    if (position_ == listed_.size) conclude(file);
  }

  void start() {
    context_.reset(EVP_MD_CTX_new());
    const EVP_MD* method = listed_.content_id.size() == 40 ? EVP_sha1() : EVP_sha256();
    if (!context_ || EVP_DigestInit_ex(context_.get(), method, nullptr) != 1)
      throw std::bad_alloc();
    const std::string header = listed_.in_lfs ? "" : fmt::format("blob {}{}", listed_.size, '\0');
    EVP_DigestUpdate(context_.get(), header.data(), header.size());
  }

  void conclude(const Input& file) {
    std::array<u8, EVP_MAX_MD_SIZE> digest{};
    unsigned length = 0;
    EVP_DigestFinal_ex(context_.get(), digest.data(), &length);
    const std::string hash = fmt::format("{:02x}", fmt::join(std::span(digest).first(length), ""));
    if (hash == listed_.content_id) {
      state_ = Input::HashState::checked;
      return;
    }
    failure_ = make_finding(Code::hash_mismatch, {name_},
                            "its hash is {}, but the Hub lists {}; {}", hash, listed_.content_id,
                            file.medium() == Medium::web
                                ? "it was damaged on the way, or by a mirror, so run again"
                                : "the copy in the cache is damaged, so fetch it again with 'hf "
                                  "download --force-download'");
    failure_->fatal = true;
  }

  const std::string name_;
  const ListedFile listed_;
  std::atomic<Input::HashState> state_ = Input::HashState::unchecked;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{nullptr, EVP_MD_CTX_free};

  std::mutex mutex_;
  std::condition_variable changed_;
  u64 changes_ = 0;
  u64 position_ = 0;  // The bytes before this offset have been hashed.
  bool hashing_ = false;
  Ranges ranges_;
  std::optional<u64> spare_bytes_;  // Set once the whole file is expected.
  u64 bytes_near_ = 0;
  u64 bytes_beyond_ = 0;
  std::optional<Finding> failure_;
};

namespace {

class CheckedInput final : public Input {
 public:
  CheckedInput(std::unique_ptr<Input> file, const std::string& name, const FileInfo& info,
               std::shared_ptr<ContentCheck> check)
      : Input(name, info), file_(std::move(file)), check_(std::move(check)) {}

  void read(const Stripes& stripes, u8* out) const override {
    if (stripes.bytes() == 0 || stripes.span() > stripes.bytes()) return file_->read(stripes, out);
    check_->read(*file_, stripes.offset, {out, stripes.bytes()});
  }

  Medium medium() const override { return file_->medium(); }
  void keep(u64 offset, u64 length) const override { file_->keep(offset, length); }
  void release(u64 offset, u64 length) const override { file_->release(offset, length); }
  void check_unchanged() const override { file_->check_unchanged(); }

  HashState hash_state() const override { return check_->state(); }
  void check_hash() const override { check_->finish(*file_); }

  /// A copy in the cache is cheap to read again, and no reader need wait for it.
  void expect_whole(u64 spare_bytes) const override {
    if (medium() == Medium::web) check_->expect_whole(spare_bytes);
  }

 private:
  std::unique_ptr<Input> file_;
  std::shared_ptr<ContentCheck> check_;
};

}  // namespace

std::shared_ptr<ContentCheck> make_content_check(const std::string& name,
                                                 const ListedFile& listed) {
  return std::make_shared<ContentCheck>(name, listed);
}

std::unique_ptr<Input> with_content_check(std::unique_ptr<Input> file, const std::string& name,
                                          const FileInfo& info,
                                          std::shared_ptr<ContentCheck> check) {
  return std::make_unique<CheckedInput>(std::move(file), name, info, std::move(check));
}

}  // namespace unquant::remote
