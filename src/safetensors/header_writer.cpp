#include "safetensors/header_writer.h"

#include <array>

#include "core/json_writer.h"

namespace unquant {

std::string encode_header(std::span<const HeaderEntry> entries, const Metadata& metadata) {
  JsonWriter json;
  json.object([&] {
    json.key("__metadata__").object([&] {
      for (const auto& [key, value] : metadata) json.field(key, value);
    });
    u64 offset = 0;
    for (const HeaderEntry& entry : entries) {
      json.key(entry.name).object([&] {
        json.field("dtype", dtype_name(entry.dtype));
        json.field("shape", entry.shape);
        json.field("data_offsets", std::array{offset, offset + entry.bytes});
      });
      offset += entry.bytes;
    }
  });

  std::string text = json.take();
  const u64 length = round_up(text.size(), 8);
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace unquant
