#include "container/zip.h"

#include <zlib.h>

#include <cstring>

#include "base/finding.h"
#include "base/text.h"
#include "base/threads.h"

namespace unquant {
namespace {

constexpr u64 zip_end_bytes = 22;
constexpr u64 zip64_locator_bytes = 20;
constexpr u64 zip64_end_bytes = 56;
constexpr u64 zip_entry_bytes = 46;
constexpr u64 zip_header_bytes = 30;
constexpr u64 longest_zip_comment = 0xFFFF;
constexpr u64 max_zip_directory_bytes = 100'000'000;

/// A little-endian field. Bytes past the end count as zero.
u64 zip_field(std::string_view record, size_t at, size_t width) {
  u64 value = 0;
  if (at < record.size()) std::memcpy(&value, &record[at], std::min(width, record.size() - at));
  return value;
}

/// The data of the ZIP64 field among an entry's extra fields; empty if it has none.
std::string_view zip64_values(std::string_view extra) {
  for (size_t at = 0; at + 4 <= extra.size(); at += 4 + zip_field(extra, at + 2, 2)) {
    if (zip_field(extra, at, 2) == 1) return extra.substr(at + 4, zip_field(extra, at + 2, 2));
  }
  return {};
}

u32 extend_crc(u32 crc, std::string_view bytes) {
  return static_cast<u32>(crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

[[noreturn]] void refuse_zip(const Input& file, std::string_view what) {
  fail(Code::bad_pickle, {file.path()}, "its zip archive {}; the file is damaged", what);
}

}  // namespace

bool has_its_crc(const SummedBytes& bytes) {
  u32 crc = 0;
  for (u64 done = 0; bytes.crc != 0 && done < bytes.length; done += MiB) {
    check_interrupt();
    crc = extend_crc(
        crc, bytes.file->read_text(bytes.offset + done, std::min(MiB, bytes.length - done)));
  }
  return crc == bytes.crc;
}

Zip::Zip(const Input& file, u64 begin, u64 length) : file_(file), begin_(begin), length_(length) {
  constexpr std::string_view end_magic = "PK\x05\x06";
  constexpr u64 usual_end = 2 * KiB;
  size_t end = std::string::npos;
  for (const u64 size : {usual_end, longest_zip_comment + usual_end}) {
    if (end != std::string::npos || length < zip_end_bytes) break;
    tail_ = bytes(length - std::min(size, length), std::min(size, length));
    end = tail_.rfind(end_magic, tail_.size() - zip_end_bytes);
  }
  if (end == std::string::npos) {
    fail(Code::truncated, {file.path()},
         "its zip archive has no end, so it was cut off; download or save it again");
  }
  head_ = bytes(0, std::min(usual_end, length));

  u64 size = zip_field(tail_, end + 12, 4);
  u64 offset = zip_field(tail_, end + 16, 4);
  if (end >= zip64_locator_bytes && tail_.substr(end - zip64_locator_bytes, 4) == "PK\x06\x07") {
    const std::string wide = bytes(zip_field(tail_, end - 12, 8), zip64_end_bytes);
    if (!wide.starts_with("PK\x06\x06")) refuse_zip(file, "has no ZIP64 record where it says");
    size = zip_field(wide, 40, 8);
    offset = zip_field(wide, 48, 8);
  }
  if (size > max_zip_directory_bytes) {
    fail(Code::limit_exceeded, {file.path()}, "its zip directory is over the limit of {} bytes",
         with_commas(max_zip_directory_bytes));
  }
  read_directory(bytes(offset, size));
}

void Zip::read_directory(std::string_view directory) {
  while (!directory.empty()) {
    const size_t name_length = zip_field(directory, 28, 2);
    const size_t extra_length = zip_field(directory, 30, 2);
    const size_t size = zip_entry_bytes + name_length + extra_length + zip_field(directory, 32, 2);
    if (!directory.starts_with("PK\x01\x02") || size > directory.size())
      refuse_zip(file_, "has a malformed directory");

    // The ZIP64 field has only the values that overflow, in the order of these calls.
    const auto wide = zip64_values(directory.substr(zip_entry_bytes + name_length, extra_length));
    size_t widened = 0;
    const auto value_at = [&](size_t at) {
      const u64 value = zip_field(directory, at, 4);
      return value == UINT32_MAX ? zip_field(wide, 8 * widened++, 8) : value;
    };
    const u64 length = value_at(24);
    const u64 stored_length = value_at(20);
    const bool is_plain = zip_field(directory, 10, 2) == 0 && stored_length == length;
    const Entry entry{value_at(42), length, static_cast<u32>(zip_field(directory, 16, 4)),
                      is_plain};

    const std::string_view path = directory.substr(zip_entry_bytes, name_length);
    const std::string_view name = path.substr(path.find('/') + 1);
    if (!path.starts_with("__MACOSX/") && !entries_.emplace(name, entry).second)
      fail(Code::duplicate_key, {file_.path()}, "its zip archive has {} twice", quote(name));
    directory.remove_prefix(size);
  }
}

std::string Zip::bytes(u64 offset, u64 length) const {
  if (offset > length_ || length > length_ - offset)
    fail(Code::truncated, {file_.path()}, "its zip archive points past its own end");
  if (offset + length <= head_.size()) return head_.substr(offset, length);
  const u64 tail_offset = length_ - tail_.size();
  if (offset >= tail_offset) return tail_.substr(offset - tail_offset, length);
  return file_.read_text(begin_ + offset, length);
}

SummedBytes Zip::locate(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) refuse_zip(file_, "lacks " + quote(name));
  const Entry& entry = found->second;
  if (!entry.is_plain) {
    fail(Code::unsupported, {file_.path()},
         "{} is compressed, which torch.save never does; repack the archive with 'zip -0'",
         quote(name));
  }
  // A local header has zeros for its sizes, and padding of its own.
  const std::string header = bytes(entry.header, zip_header_bytes);
  if (!header.starts_with(zip_magic)) refuse_zip(file_, "has no header for " + quote(name));
  const u64 offset =
      entry.header + zip_header_bytes + zip_field(header, 26, 2) + zip_field(header, 28, 2);
  if (offset > length_ || entry.length > length_ - offset)
    fail(Code::truncated, {file_.path()}, "{} runs past the end of the archive", quote(name));
  return {&file_, begin_ + offset, entry.length, entry.crc};
}

std::string Zip::read(std::string_view name, u64 most_bytes) const {
  const SummedBytes entry = locate(name);
  if (entry.length > most_bytes) {
    fail(Code::limit_exceeded, {file_.path()}, "{} is over the limit of {} bytes", quote(name),
         with_commas(most_bytes));
  }
  std::string text = bytes(entry.offset - begin_, entry.length);
  if (entry.crc != 0 && extend_crc(0, text) != entry.crc) {
    fail(Code::bad_checksum, {file_.path()}, "{} has a wrong CRC; download or copy the file again",
         quote(name));
  }
  return text;
}

}  // namespace unquant
