// Checkpoints that exist only in memory, for unit tests and fuzzers.
#pragma once

#include <cstring>
#include <map>
#include <stdexcept>

#include "container/safetensors.h"
#include "storage/store.h"

namespace unquant::test {

class MemoryFile final : public Input {
 public:
  MemoryFile(const Path& path, std::string bytes, std::vector<Stripes>* log = nullptr)
      : Input(path.string(), {.kind = FileInfo::Kind::file, .size = bytes.size()}),
        bytes_(std::move(bytes)),
        log_(log) {}

  using Input::read;
  void read(const Stripes& stripes, u8* out) const override {
    if (log_) log_->push_back(stripes);
    for (u64 i = 0; i < stripes.count && stripes.length > 0; ++i) {
      const u64 offset = stripes.offset + i * stripes.stride;
      if (offset > size() || stripes.length > size() - offset)
        throw std::logic_error("a read leaves its file");
      std::memcpy(out + i * stripes.length, bytes_.data() + offset, stripes.length);
    }
  }
  void release(u64 /*offset*/, u64 /*length*/) const override {}
  void check_unchanged() const override {}

 private:
  std::string bytes_;
  std::vector<Stripes>* log_;
};

/// Files by their absolute paths. A folder exists if a file is in it.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(std::map<Path, std::string> files) : files_(std::move(files)) {}

  std::optional<FileInfo> find(const Path& path) const override {
    const Path plain = resolve(path);
    const u64 inode = std::hash<std::string>()(plain.string());
    if (const auto file = files_.find(plain); file != files_.end())
      return FileInfo{.kind = FileInfo::Kind::file, .inode = inode, .size = file->second.size()};
    if (list(plain).empty()) return std::nullopt;
    return FileInfo{.kind = FileInfo::Kind::folder, .inode = inode};
  }

  std::vector<std::string> list(const Path& folder) const override {
    std::set<std::string> names;
    for (const auto& [path, bytes] : files_) {
      const std::string first = path.lexically_relative(resolve(folder)).begin()->string();
      if (first != "." && first != "..") names.insert(first);
    }
    return {names.begin(), names.end()};
  }

  Path resolve(const Path& path) const override {
    const Path normal = path.lexically_normal();
    return normal.has_filename() ? normal : normal.parent_path();
  }

  std::unique_ptr<Input> open(const Path& path, Content /*content*/) const override {
    const auto file = files_.find(resolve(path));
    if (file == files_.end()) fail(Code::not_found, {path.string()}, "no such file");
    return std::make_unique<MemoryFile>(path, file->second);
  }

 private:
  std::map<Path, std::string> files_;
};

struct TensorData {
  std::string name;
  DType dtype;
  Shape shape;
  std::string bytes = std::string(element_count(shape) * dtype_width(dtype), '\0');
};

template <class T>
std::string raw_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// A safetensors file.
inline std::string shard_of(const std::vector<TensorData>& tensors,
                            const Metadata& metadata = {{"format", "pt"}}) {
  std::vector<HeaderEntry> entries;
  std::string data;
  for (const TensorData& tensor : tensors) {
    entries.push_back({tensor.name, tensor.dtype, tensor.shape, tensor.bytes.size()});
    data += tensor.bytes;
  }
  return encode_header(entries, metadata) + data;
}

}  // namespace unquant::test
