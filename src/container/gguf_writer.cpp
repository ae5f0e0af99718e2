#include "container/gguf_writer.h"

#include <algorithm>

#include "base/text.h"

namespace unquant {
namespace {

std::string string_field(std::string_view text) {
  return bytes_of_number(u64{text.size()}).append(text);
}

u32 type_number(const StoredTensor& tensor) {
  if (tensor.blocks) return static_cast<u32>(tensor.blocks->kind);
  return std::ranges::find(gguf_plain_types, tensor.dtype, &std::pair<u32, DType>::second)->first;
}

}  // namespace

GgufKeys::GgufKeys(const Input& file, const ModelKeys& keys) {
  std::map<u64, const decltype(keys.values)::value_type*> by_offset;
  u64 end = 0;
  for (const auto& entry : keys.values) {
    by_offset[entry.second.offset] = &entry;
    end = std::max(end, entry.second.offset + entry.second.bytes);
  }
  const std::string header = file.read_text(0, end);
  entries_.reserve(by_offset.size());
  for (const auto& [offset, entry] : by_offset)
    entries_.push_back({entry->first, header.substr(offset, entry->second.bytes)});
}

bool GgufKeys::has(std::string_view key) const {
  return std::ranges::count(entries_, key, &Entry::key) > 0;
}

void GgufKeys::remove_if(const std::function<bool(std::string_view)>& is_unwanted) {
  std::erase_if(entries_, [&](const Entry& entry) { return is_unwanted(entry.key); });
}

void GgufKeys::set_flag(std::string_view key, bool value) {
  set_bytes(key, GgufValueType::boolean, bytes_of_number(value));
}
void GgufKeys::set(std::string_view key, u16 value) {
  set_bytes(key, GgufValueType::uint16, bytes_of_number(value));
}
void GgufKeys::set(std::string_view key, u32 value) {
  set_bytes(key, GgufValueType::uint32, bytes_of_number(value));
}
void GgufKeys::set(std::string_view key, i32 value) {
  set_bytes(key, GgufValueType::int32, bytes_of_number(value));
}
void GgufKeys::set(std::string_view key, float value) {
  set_bytes(key, GgufValueType::float32, bytes_of_number(value));
}
void GgufKeys::set(std::string_view key, std::string_view text) {
  set_bytes(key, GgufValueType::string, string_field(text));
}

void GgufKeys::set(std::string_view key, std::span<const std::string> texts) {
  std::string value = bytes_of_number(GgufValueType::string) + bytes_of_number(u64{texts.size()});
  for (const std::string& text : texts) value += string_field(text);
  set_bytes(key, GgufValueType::array, value);
}

void GgufKeys::set_bytes(std::string_view key, GgufValueType type, std::string_view value) {
  const auto known = std::ranges::find(entries_, key, &Entry::key);
  Entry& entry = known == entries_.end() ? entries_.emplace_back() : *known;
  entry = {std::string(key), string_field(key).append(bytes_of_number(type)).append(value)};
}

std::string GgufKeys::header(std::span<const StoredTensor* const> tensors, u64 alignment) const {
  // A tokenizer takes megabytes, which growing would copy again.
  u64 room = alignment + 256 * (tensors.size() + 1);
  for (const Entry& entry : entries_) room += entry.bytes.size();
  std::string text(gguf_magic);
  text.reserve(room);
  text += bytes_of_number(u32{3}) + bytes_of_number(u64{tensors.size()}) +
          bytes_of_number(u64{entries_.size()});
  for (const Entry& entry : entries_) text += entry.bytes;
  u64 offset = 0;
  for (const StoredTensor* tensor : tensors) {
    const Shape shape = tensor->value_shape();
    text += string_field(tensor->name) + bytes_of_number(static_cast<u32>(shape.size()));
    for (size_t axis = shape.size(); axis-- > 0;) text += bytes_of_number(shape[axis]);
    text += bytes_of_number(type_number(*tensor)) + bytes_of_number(offset);
    offset += round_up(tensor->bytes, alignment);
  }
  text.resize(round_up(text.size(), alignment));
  return text;
}

}  // namespace unquant
