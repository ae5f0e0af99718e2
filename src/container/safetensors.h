// safetensors: its strict header check, whose results lie inside the file, and writing a header.
#pragma once

#include "base/text.h"
#include "container/container.h"

namespace unquant {

Container safetensors_row();

inline constexpr u64 max_header_bytes = 100'000'000;
inline constexpr u64 hub_header_bytes = 25'000'000;

/// Reports every fault to `findings`, and returns the entries that are sound.
Header read_header(const Input& file, Findings& findings);

inline constexpr u64 impostor_sample_bytes = 512;

inline bool is_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

/// What a file that starts with `start` really is, and what to do about it.
std::optional<std::string_view> identify_impostor(std::string_view start);

/// The base of the header parsers of safetensors and GGUF, which report a fault and go on.
class HeaderChecker {
 protected:
  HeaderChecker(const Input& file, Findings& findings) : file_(file), findings_(findings) {}

  /// Returns false, for a check to return in turn. Throws once there are too many errors.
  template <class... Args>
  bool report(Code code, std::string_view tensor, fmt::format_string<Args...> message,
              Args&&... args) {
    findings_.add(code, {file_.path(), std::string(tensor)}, message, std::forward<Args>(args)...);
    if (info(code).converting == Severity::error && ++errors_ == most_faults_in_a_file) {
      fail(Code::limit_exceeded, {file_.path()}, "the check stopped at the limit of {} errors",
           with_commas(errors_));
    }
    return false;
  }

  void report_truncated(u64 described_bytes) {
    report(Code::truncated, {},
           "the file is {} short of the {} that its header describes; download it again",
           count_of(described_bytes - file_.size(), "byte"), with_commas(described_bytes));
  }

  const Input& file_;
  Findings& findings_;

 private:
  size_t errors_ = 0;
};

struct HeaderEntry {
  std::string_view name;
  DType dtype;
  std::span<const u64> shape;
  u64 bytes;
};

/// All that precedes the data of a file whose tensors lie back to back, in this order.
std::string encode_header(std::span<const HeaderEntry> entries, const Metadata& metadata);

}  // namespace unquant
