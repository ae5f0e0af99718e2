// Containers: the file formats that hold tensors. Each is one file here, and one row of the table
// in container.cpp. The rest of the program goes by the row, and names none of them but
// safetensors, which it writes.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/finding.h"
#include "base/shape.h"
#include "container/zip.h"
#include "storage/store.h"

namespace unquant {

using Metadata = std::map<std::string, std::string, std::less<>>;

class Assembly;

struct StoredTensor {
  std::string name;
  DType dtype{};
  Shape shape;
  const Input* file = nullptr;
  u64 offset = 0;  ///< From the start of the file.
  u64 bytes = 0;

  /// For a tensor of quantized blocks. Its `dtype` is then U8, and its last axis counts bytes.
  const BlockType* blocks = nullptr;

  /// Set if its values are not one run of a real file. It is then what `file` points to.
  std::shared_ptr<const Assembly> assembly{};
  /// Set too if they are one run with the last two axes swapped, which kernels undo fastest.
  std::shared_ptr<const StoredTensor> transposed{};

  size_t rank() const { return shape.size(); }
  u64 elements() const { return element_count(shape); }
  Location location() const { return {file->path(), name}; }

  // The type and the shape as the file states them. For blocks, this shape counts values.
  std::string_view type_name() const { return blocks ? blocks->name : dtype_name(dtype); }
  Shape value_shape() const;

  /// "F32 [2, 3]"
  std::string type_text() const;
};

struct Header {
  std::vector<StoredTensor> tensors{};  ///< In the order in which they are best read.
  Metadata metadata{};
  u64 data_offset = 0;    ///< 0 unless the file ends in its tensors' data, back to back.
  bool complete = false;  ///< No entry had to be left out.

  // The rest is for files that hold more than a model's tensors.
  std::string state_dict{};  ///< The path of the dict that was chosen among their objects.
  std::vector<std::string> skipped{};  ///< That dict's values that are no tensors.
  std::vector<Finding> unreadable{};   ///< One for each tensor of a kind that cannot be read.
  std::vector<SummedBytes> summed{};   ///< What the tensors are read from, with checksums.
};

/// An open file of weights and its checked header.
struct Shard {
  std::unique_ptr<Input> file;
  Header header;
};

/// What a file says of its model, in a container that has typed keys for that. Of the long arrays,
/// which are most of a header, only the tokens are kept.
struct ModelKeys {
  struct Value {
    std::optional<i64> integer;
    std::optional<double> number;     ///< Whole or not.
    std::optional<std::string> text;  ///< Only of a chat template or a kind of rope scaling.
    std::optional<std::vector<i64>> integers;  ///< An array that is no longer than a shape.
    u64 offset = 0;                            ///< Of its key, in the model's first file.
    u64 bytes = 0;                             ///< Of the key and the value together.
  };

  std::string architecture;  ///< Empty if it is not stated.
  std::map<std::string, Value, std::less<>> values;
  std::string token_texts;      ///< Back to back.
  std::vector<u32> token_ends;  ///< In `token_texts`, by id.

  std::optional<std::string_view> token(u64 id) const {
    if (id >= token_ends.size()) return std::nullopt;
    const u32 begin = id == 0 ? 0 : token_ends[id - 1];
    return std::string_view(token_texts).substr(begin, token_ends[id] - begin);
  }

  /// Null if there is no such key.
  const Value* find(std::string_view key) const {
    const auto found = values.find(key);
    return found == values.end() ? nullptr : &found->second;
  }

  std::optional<i64> integer(std::string_view key) const {
    const Value* value = find(key);
    return value ? value->integer : std::nullopt;
  }
};

/// All the files of one model.
struct ModelFiles {
  std::vector<Shard> shards;
  ModelKeys keys;
  bool complete = true;  ///< If not, the reason has been reported.
  /// Its weights are F32 masters, so its other floats become F32 too unless a type is asked for.
  bool widens_floats = false;
  Path side_folder;  ///< A subfolder that may hold the config and the tokenizer.
};

struct OpenOptions {
  std::optional<std::string> state_dict{};
  u64 threads = 1;
  /// The file was found in a folder, so what its name says of the other files there must be true.
  bool among_others = false;
};

/// So much of a file's start tells the containers apart.
inline constexpr u64 signature_bytes = 9;

struct Container {
  std::string_view name;
  std::vector<std::string_view> extensions{};  ///< In lower case; only those that are its alone.

  /// Whether a file that starts with these `signature_bytes`, or with fewer, is one.
  bool (*starts_like)(std::string_view start) = nullptr;

  /// For a container whose files each stand alone, and are grouped by an index. Reports every
  /// fault, and returns the tensors that are sound. The others have `open` instead.
  Header (*read_header)(const Input& file, const OpenOptions& options,
                        Findings& findings) = nullptr;

  /// For a container that training leaves: the name from which to open it, if a folder with these
  /// names holds one.
  std::optional<std::string> (*find)(std::span<const std::string> names) = nullptr;

  /// For a container with an extension: maps the names of all files of one model to the same text.
  std::string (*model_of)(const std::string& name) = nullptr;

  /// Opens the file at `path`, and the others of its model. It may report faults, or throw one.
  void (*open)(const Store& store, const Path& path, const OpenOptions& options, Findings& findings,
               ModelFiles& files) = nullptr;

  /// The file holds the model's settings and tokenizer, under names of its own, and states the type
  /// of every tensor. A config beside it does not describe it, and --like names one that does.
  bool is_self_contained = false;
  bool (*has_foreign_name)(const StoredTensor* tensor) = nullptr;  ///< One of those names.
};

std::span<const Container> containers();
const Container& safetensors_container();

/// For a message: "a, b and c".
std::string container_names();

/// The container whose extension `name` has, in any case; or null.
const Container* container_named(std::string_view name);

/// The container as which a file is read. Its first bytes count for more than its extension, unless
/// it is named as safetensors.
const Container& container_of(const Input& file);

/// The same, except that a file which is named as a part of a training checkpoint is not read.
const Container& container_of(const Store& store, const Path& path);

/// Reports why a file could not be read, as an error under any policy.
void report_unreadable(const Error& error, Findings& findings);

/// Whether a path that a file states leads to somewhere in that file's folder.
bool stays_inside(std::string_view relative_path);

}  // namespace unquant
