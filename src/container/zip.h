// Where the entries of a zip archive lie, so that they can be read in place. Zip libraries hand out
// streams instead. PKWARE's APPNOTE.TXT defines the format.
#pragma once

#include <map>

#include "storage/input.h"

namespace unquant {

inline constexpr std::string_view zip_magic = "PK\x03\x04";

/// Bytes of a file, and the CRC-32 that they should have. A CRC of 0 is none.
struct SummedBytes {
  const Input* file = nullptr;
  u64 offset = 0;
  u64 length = 0;
  u32 crc = 0;
};

/// Reads the bytes in pieces.
bool has_its_crc(const SummedBytes& bytes);

class Zip {
 public:
  /// The archive is the `length` bytes at `begin`. Throws `Error` if it is cut off or malformed.
  Zip(const Input& file, u64 begin, u64 length);

  // Names are without the one folder that holds all entries.

  bool has(std::string_view name) const { return entries_.contains(name); }

  /// Any thread may ask. Throws `Error` if the entry is absent or compressed.
  SummedBytes locate(std::string_view name) const;

  /// A whole entry, which is held to its CRC.
  std::string read(std::string_view name, u64 most_bytes) const;

 private:
  struct Entry {
    u64 header;
    u64 length;
    u32 crc;
    bool is_plain;
  };

  void read_directory(std::string_view directory);
  std::string bytes(u64 offset, u64 length) const;

  const Input& file_;
  u64 begin_;
  u64 length_;
  // The two ends hold all that is needed of a small archive, which spares it further round trips.
  std::string head_;
  std::string tail_;
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace unquant
