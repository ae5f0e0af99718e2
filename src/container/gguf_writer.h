// Writing the header of a GGUF file, whose layout `gguf.h` gives.
#pragma once

#include <functional>

#include "container/gguf.h"

namespace unquant {

/// The keys of a header, in order. Those of another file pass through with their bytes unread.
class GgufKeys {
 public:
  GgufKeys() = default;
  /// Those of `file`, which the parser has described as `keys`.
  GgufKeys(const Input& file, const ModelKeys& keys);

  bool has(std::string_view key) const;
  void remove_if(const std::function<bool(std::string_view key)>& is_unwanted);

  // A key that is there already keeps its place.
  void set_flag(std::string_view key, bool value);
  void set(std::string_view key, u16 value);
  void set(std::string_view key, u32 value);
  void set(std::string_view key, i32 value);
  void set(std::string_view key, float value);
  void set(std::string_view key, std::string_view text);
  void set(std::string_view key, std::span<const std::string> texts);

  /// A header of version 3, with its padding, for tensors whose data follows in this order.
  std::string header(std::span<const StoredTensor* const> tensors, u64 alignment) const;

 private:
  struct Entry {
    std::string key;
    std::string bytes;  ///< Of the key, the type and the value.
  };

  void set_bytes(std::string_view key, GgufValueType type, std::string_view value);

  std::vector<Entry> entries_;
};

}  // namespace unquant
