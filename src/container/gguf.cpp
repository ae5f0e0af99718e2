#include "container/gguf.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <tuple>

#include "base/name_table.h"
#include "base/text.h"
#include "base/threads.h"
#include "container/safetensors.h"
#include "storage/files.h"

namespace unquant {
namespace {

using ValueType = GgufValueType;

/// Nothing for strings, arrays and numbers that are no type.
std::optional<DType> scalar_dtype(ValueType type) {
  switch (type) {
    case ValueType::uint8: return DType::U8;
    case ValueType::int8: return DType::I8;
    case ValueType::uint16: return DType::U16;
    case ValueType::int16: return DType::I16;
    case ValueType::uint32: return DType::U32;
    case ValueType::int32: return DType::I32;
    case ValueType::float32: return DType::F32;
    case ValueType::boolean: return DType::BOOL;
    case ValueType::uint64: return DType::U64;
    case ValueType::int64: return DType::I64;
    case ValueType::float64: return DType::F64;
    default: return std::nullopt;
  }
}

std::optional<DType> plain_tensor_dtype(u32 type) {
  for (const auto& [number, dtype] : gguf_plain_types) {
    if (number == type) return dtype;
  }
  return std::nullopt;
}

/// Reads a header from front to back. Nothing says how long it is, so each read is larger than the
/// last: a small header costs one, and a far one with a tokenizer a few.
class HeaderCursor {
 public:
  explicit HeaderCursor(const Input& file) : file_(file) {}

  u64 position() const { return position_; }

  /// Throws unless `count` items of `size` bytes can follow.
  void expect(u64 count, u64 size, std::string_view what) const {
    if (count > (file_.size() - position_) / size) {
      fail(Code::truncated, {file_.path()},
           "the file ends inside its header, which has {} at byte {}; download it again", what,
           with_commas(position_));
    }
    if (count > (max_header_bytes - position_) / size) {
      fail(Code::limit_exceeded, {file_.path()},
           "the header, with {} at byte {}, is over the limit of {} bytes", what,
           with_commas(position_), with_commas(max_header_bytes));
    }
  }

  /// Valid until the next call.
  std::string_view take(u64 length, std::string_view what) {
    expect(length, 1, what);
    if (position_ + length > window_start_ + window_.size()) refill(length);
    position_ += length;
    return std::string_view(window_).substr(position_ - length - window_start_, length);
  }

  void skip(u64 count, u64 size, std::string_view what) {
    expect(count, size, what);
    position_ += count * size;
  }

  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(sizeof value, "a number").data(), sizeof value);
    return value;
  }

  std::string_view string() { return take(number<u64>(), "a string"); }

 private:
  void refill(u64 length) {
    check_interrupt();
    window_start_ = position_;
    window_ = file_.read_text(position_,
                              std::min(std::max(length, read_bytes_), file_.size() - position_));
    read_bytes_ = std::min(4 * read_bytes_, 4 * MiB);
  }

  const Input& file_;
  u64 position_ = 0;
  std::string window_;
  u64 window_start_ = 0;
  u64 read_bytes_ = 64 * KiB;
};

class GgufParser : HeaderChecker {
 public:
  GgufParser(const Input& file, Findings& findings)
      : HeaderChecker(file, findings), cursor_(file) {}

  GgufHeader parse() {
    check_magic();
    check_version();
    const u64 tensor_count = cursor_.number<u64>();
    const u64 key_count = cursor_.number<u64>();
    check_count(tensor_count, least_tensor_bytes, "tensor");
    check_count(key_count, least_key_bytes, "key");
    for (u64 i = 0; i < key_count; ++i) parse_key();
    drop_own_metadata();
    result_.has_all_keys = true;

    std::vector<Entry> entries;
    for (u64 i = 0; i < tensor_count; ++i) entries.push_back(parse_entry());
    Header& header = result_.header;
    header.data_offset = round_up(cursor_.position(), alignment_);
    if (!has_unique_names(entries)) return std::move(result_);
    for (Entry& entry : entries) {
      if (measure(entry) && place(entry.tensor)) header.tensors.push_back(std::move(entry.tensor));
    }
    header.complete = header.tensors.size() == entries.size();
    check_tiling();
    return std::move(result_);
  }

 private:
  static constexpr u64 least_key_bytes = 8 + 4 + 1;
  static constexpr u64 least_tensor_bytes = 8 + 4 + 4 + 8;

  /// As the file states it: the shape counts values, and the offset is within the data.
  struct Entry {
    StoredTensor tensor;
    u32 type = 0;
  };

  /// For a fault past which the header cannot be followed.
  template <class... Args>
  [[noreturn]] void give_up(fmt::format_string<Args...> message, Args&&... args) const {
    fail(Code::bad_gguf, {file_.path()}, message, std::forward<Args>(args)...);
  }

  void check_magic() {
    const std::string start = file_.read_start(impostor_sample_bytes);
    if (start.starts_with(gguf_magic)) return cursor_.skip(gguf_magic.size(), 1, "its name");
    const bool older = is_one_of(start.substr(0, 4), {"lmgg", "fmgg", "tjgg"});
    fail(Code::not_gguf, {file_.path()}, "{}",
         older ? "this is the GGML format that came before GGUF; get a GGUF file of the model"
               : identify_impostor(start).value_or(
                     "it does not start as a GGUF or safetensors file does; download it again"));
  }

  void check_version() {
    const u32 version = cursor_.number<u32>();
    if ((version & 0xFFFF) == 0)
      give_up("by its version it is big-endian; the gguf package's gguf-convert-endian turns it");
    if (version != 2 && version != 3)
      give_up("it has GGUF version {}, and only versions 2 and 3 can be read", version);
  }

  void check_count(u64 count, u64 least_bytes, std::string_view noun) const {
    cursor_.expect(count, least_bytes, count_of(count, noun));
    if (count > max_gguf_entries) {
      fail(Code::limit_exceeded, {file_.path()}, "the header has {}, over the limit of {}",
           count_of(count, noun), with_commas(max_gguf_entries));
    }
  }

  std::string parse_name(std::string_view what) {
    std::string name(cursor_.string());
    if (!is_utf8(name)) give_up("the {} {} is not UTF-8", what, quote(printable(name)));
    return name;
  }

  void parse_key() {
    ModelKeys::Value value;
    value.offset = cursor_.position();
    std::string key = parse_name("key");
    const auto type = cursor_.number<ValueType>();
    if (type == ValueType::string) {
      value.text = parse_text(key);
    } else if (type == ValueType::array) {
      value.integers = parse_array(key);
    } else if (type == ValueType::float32) {
      value.number = cursor_.number<float>();
    } else if (type == ValueType::float64) {
      value.number = cursor_.number<double>();
    } else if (const auto one = parse_scalars(key, type, 1)) {
      value.integer = one->front();
      value.number = static_cast<double>(one->front());
    }
    value.bytes = cursor_.position() - value.offset;
    if (key == "general.alignment") {
      alignment_ = static_cast<u64>(value.integer.value_or(0));
      if (type != ValueType::uint32 || !std::has_single_bit(alignment_))
        give_up("the key {} must be a power of two, stored as a u32", quote(key));
    }
    const auto [place, is_new] = result_.keys.values.emplace(std::move(key), std::move(value));
    if (!is_new) {
      report(Code::duplicate_key, {},
             "the key {} is there twice, and readers disagree on which wins", quote(place->first));
    }
  }

  std::optional<std::string> parse_text(const std::string& key) {
    const std::string_view text = cursor_.string();
    if (key == "general.architecture") result_.keys.architecture = text;
    if (!is_utf8(text)) return std::nullopt;
    result_.header.metadata.emplace(key, text);
    const bool is_kept =
        key.starts_with("tokenizer.chat_template") || key.ends_with(".scaling.type");
    return is_kept ? std::optional<std::string>(text) : std::nullopt;
  }

  std::optional<std::vector<i64>> parse_array(const std::string& key) {
    const auto type = cursor_.number<ValueType>();
    const u64 count = cursor_.number<u64>();
    if (type == ValueType::array)
      give_up("the key {} holds nested arrays, which llama.cpp does not read either", quote(key));
    if (type != ValueType::string) return parse_scalars(key, type, count);
    cursor_.expect(count, sizeof(u64), "an array");
    ModelKeys& keys = result_.keys;
    const bool are_tokens = key == "tokenizer.ggml.tokens";
    for (u64 i = 0; i < count; ++i) {
      if (are_tokens) {
        keys.token_ends.push_back(
            static_cast<u32>(keys.token_texts.append(cursor_.string()).size()));
      } else {
        cursor_.skip(cursor_.number<u64>(), 1, "a string");
      }
    }
    return std::nullopt;
  }

  /// Returns the values if they are a few integers, and else skips them.
  std::optional<std::vector<i64>> parse_scalars(const std::string& key, ValueType type, u64 count) {
    const std::optional<DType> dtype = scalar_dtype(type);
    if (!dtype)
      give_up("the key {} has the unknown value type {}", quote(key), static_cast<u32>(type));
    if (*dtype == DType::F32 || *dtype == DType::F64 || count > max_rank) {
      cursor_.skip(count, dtype_width(*dtype), "a value");
      return std::nullopt;
    }
    const std::string_view bytes = cursor_.take(count * dtype_width(*dtype), "a value");
    std::vector<i64> values(count);
    for (u64 i = 0; i < count; ++i)
      values[i] = integer_at(*dtype, reinterpret_cast<const u8*>(bytes.data()), i);
    return values;
  }

  /// These keys describe the GGUF file, and would be untrue of any other.
  void drop_own_metadata() {
    const std::string& architecture = result_.keys.architecture;
    const std::string of_model = architecture + ".";
    std::erase_if(result_.header.metadata, [&](const auto& entry) {
      return starts_with_any(entry.first, {"general.", "tokenizer.", "split.", "quantize."}) ||
             (!architecture.empty() && entry.first.starts_with(of_model));
    });
  }

  Entry parse_entry() {
    Entry entry;
    StoredTensor& tensor = entry.tensor;
    tensor.file = &file_;
    tensor.name = parse_name("tensor name");
    const u32 rank = cursor_.number<u32>();
    if (rank > max_rank) {
      fail(Code::limit_exceeded, tensor.location(), "tensor {} has {} axes, over the limit of {}",
           quote(tensor.name), with_commas(rank), max_rank);
    }
    tensor.shape.resize(rank);
    for (u32 axis = rank; axis-- > 0;) tensor.shape[axis] = cursor_.number<u64>();
    entry.type = cursor_.number<u32>();
    tensor.offset = cursor_.number<u64>();
    return entry;
  }

  bool has_unique_names(const std::vector<Entry>& entries) {
    NameTable names;
    names.reserve(entries.size());
    for (const auto& [tensor, type] : entries) {
      if (!names.insert(tensor.name).second) {
        report(Code::duplicate_key, tensor.name, "two tensors have the name {}",
               quote(tensor.name));
      }
    }
    return names.size() == entries.size();
  }

  /// Gives the tensor its type and size.
  bool measure(Entry& entry) {
    StoredTensor& tensor = entry.tensor;
    const std::optional<DType> dtype = plain_tensor_dtype(entry.type);
    tensor.dtype = dtype.value_or(DType::U8);
    tensor.blocks = find_block_type(entry.type);
    if (!dtype && !tensor.blocks) {
      return report(Code::unknown_dtype, tensor.name,
                    "tensor {} has the unknown type {}, perhaps of a fork of llama.cpp or one that "
                    "it has retired; use another quantization of the model",
                    quote(tensor.name), entry.type);
    }

    // An empty axis must not hide the others, which loaders multiply in any order.
    Shape sizes = tensor.shape;
    std::erase(sizes, 0);
    if (!checked_product(sizes, 64)) {
      return report(Code::size_overflow, tensor.name,
                    "the size of tensor {}, {}, overflows 64 bits", quote(tensor.name),
                    shape_text(tensor.shape));
    }
    if (const BlockType* blocks = tensor.blocks) {
      const u64 row = tensor.shape.empty() ? 1 : tensor.shape.back();
      if (row % blocks->values != 0) {
        return report(Code::bad_gguf, tensor.name,
                      "tensor {} has rows of {}, which are not whole {} blocks of {}",
                      quote(tensor.name), count_of(row, "value"), blocks->name, blocks->values);
      }
      tensor.shape.back() = row / blocks->values * blocks->bytes;
    }
    tensor.bytes = tensor.elements() * dtype_width(tensor.dtype);
    return true;
  }

  /// Makes its offset count from the start of the file.
  bool place(StoredTensor& tensor) {
    if (tensor.offset % alignment_ != 0) {
      return report(Code::bad_gguf, tensor.name,
                    "tensor {} has the offset {}, which is no multiple of the alignment, {}",
                    quote(tensor.name), tensor.offset, alignment_);
    }
    const u64 start = result_.header.data_offset;
    if (tensor.offset > UINT64_MAX - start - tensor.bytes - alignment_) {
      return report(Code::size_overflow, tensor.name, "the end of tensor {} overflows 64 bits",
                    quote(tensor.name));
    }
    tensor.offset += start;
    return true;
  }

  /// Only padding may lie between tensors. A gap proves nothing once a tensor has been left out.
  void check_tiling() {
    Header& header = result_.header;
    std::ranges::sort(header.tensors, {}, [](const StoredTensor& tensor) {
      return std::tie(tensor.offset, tensor.bytes, tensor.name);
    });
    u64 end = cursor_.position();
    std::string last = "the header";
    for (const StoredTensor& tensor : header.tensors) {
      const u64 expected = round_up(end, alignment_);
      if (tensor.offset < end) {
        report(Code::overlap, tensor.name,
               "tensor {} starts inside {}; each needs bytes of its own", quote(tensor.name), last);
      } else if (tensor.offset > expected && header.complete) {
        report(Code::hole, tensor.name, "no tensor owns the {} between {} and tensor {}",
               count_of(tensor.offset - expected, "byte"), last, quote(tensor.name));
      }
      if (tensor.bytes > 0 && tensor.offset + tensor.bytes > end) {
        end = tensor.offset + tensor.bytes;
        last = "tensor " + quote(tensor.name);
      }
    }
    check_end(end, last);
  }

  /// The last padding may be absent, and with it the place of an empty tensor.
  void check_end(u64 end, std::string_view last) {
    Header& header = result_.header;
    const u64 size = file_.size();
    if (end > size) {
      report_truncated(end);
      header.complete = false;
    } else if (size > round_up(end, alignment_) && header.complete) {
      report(Code::trailing_bytes, {},
             "{} and its padding are followed by {}, as when a resumed download appends twice; "
             "download it again",
             last, count_of(size - round_up(end, alignment_), "trailing byte"));
    }
    std::erase_if(header.tensors, [&](const StoredTensor& tensor) {
      return tensor.bytes > 0 && tensor.offset + tensor.bytes > size;
    });
    for (StoredTensor& tensor : header.tensors) tensor.offset = std::min(tensor.offset, size);
    header.data_offset = std::min(header.data_offset, size);
  }

  HeaderCursor cursor_;
  GgufHeader result_;
  u64 alignment_ = usual_gguf_alignment;
};

}  // namespace

GgufHeader read_gguf_header(const Input& file, Findings& findings) {
  return reporting_errors(findings, [&] { return GgufParser(file, findings).parse(); });
}

namespace {

constexpr std::string_view gguf_extension = ".gguf";

/// STEM-0000i-of-0000n.gguf, as llama-gguf-split names the parts of a model.
struct PartName {
  std::string stem;
  u64 number;
  u64 count;
  std::string extension;

  std::string of_part(u64 part) const { return gguf_part_name(stem, part, count, extension); }
};

std::optional<PartName> parse_part_name(const std::string& name) {
  constexpr size_t digits = 5;
  constexpr size_t ending = std::string_view("-00001-of-00002.gguf").size();
  if (name.size() < ending || !lowercase(name).ends_with(gguf_extension)) return std::nullopt;
  const size_t at = name.size() - ending;
  const PartName parsed{name.substr(0, at), parse_count(name.substr(at + 1, digits)).value_or(0),
                        parse_count(name.substr(at + 5 + digits, digits)).value_or(0),
                        name.substr(name.size() - gguf_extension.size())};
  const bool fits = parsed.number >= 1 && parsed.number <= parsed.count;
  return fits && parsed.of_part(parsed.number) == name ? std::optional(parsed) : std::nullopt;
}

struct GgufPart {
  u64 number = 1;
  std::unique_ptr<Input> file;
  GgufHeader contents{};
};

class GgufGathering {
 public:
  GgufGathering(const Store& store, const Path& path, Findings& findings)
      : store_(store),
        path_(path),
        name_(parse_part_name(path.filename().string())),
        findings_(findings) {}

  ModelFiles run(bool among_others) {
    GgufPart& given = parts_.emplace_back(GgufPart{1, store_.open(path_, Store::Content::weights)});
    given.contents = read_gguf_header(*given.file, findings_);
    // A file that was merged from parts has a count of 0, and often still the name of a part.
    const ModelKeys::Value* stated = given.contents.keys.find("split.count");
    const i64 count = stated ? stated->integer.value_or(-1) : 0;
    if (count < 0) {
      report(given, "split.count is not a count, so other parts of the model may be missing");
    } else if (name_ && (count != 0 || among_others || !given.contents.has_all_keys)) {
      given.number = name_->number;
      if (has_key(given, "split.count", name_->count, "its name says")) open_other_parts();
    } else if (count > 1) {
      report(given, fmt::format("split.count is {0}, but its name is not that of a part, such as "
                                "NAME-00001-of-{0:05}.gguf; restore the names of all parts",
                                count));
    }

    files_.keys = std::move(parts_.front().contents.keys);
    for (GgufPart& part : parts_) {
      if (&part != &parts_.front()) part.contents.header.metadata.clear();
      files_.shards.push_back({std::move(part.file), std::move(part.contents.header)});
    }
    return std::move(files_);
  }

 private:
  void report(const GgufPart& part, const std::string& message) {
    findings_.add(Code::bad_gguf, {part.file->path()}, "{}", message);
    files_.complete = false;
  }

  /// A header that could not be read has been reported, and gets the benefit of the doubt.
  bool has_key(const GgufPart& part, std::string_view key, u64 expected, std::string_view witness) {
    const std::optional<i64> stated = part.contents.keys.integer(key);
    if (!part.contents.has_all_keys || stated == static_cast<i64>(expected)) return true;
    report(part, fmt::format("{} is {}, but {} {}; the parts may have been renamed or mixed up",
                             key, stated ? std::to_string(*stated) : "absent", witness, expected));
    return false;
  }

  void open_other_parts() {
    if (name_->count == 1) return;
    find_other_parts();
    // Each part collects its own faults, so that their order does not depend on the threads.
    std::deque<Findings> faults;
    for (size_t i = 1; i < parts_.size(); ++i) faults.emplace_back(findings_.policy());
    const u64 readers = is_far(parts_.front().file->medium()) ? far_readers : 1;
    for_each_in_parallel(faults.size(), readers, [&](u64 i) {
      parts_[i + 1].contents = read_gguf_header(*parts_[i + 1].file, faults[i]);
    });
    for (const Findings& of_part : faults) {
      for (const Finding& fault : of_part.all()) findings_.add(fault);
    }
    std::ranges::sort(parts_, {}, &GgufPart::number);
    check_numbering();
  }

  void find_other_parts() {
    for (u64 number = 1; number <= name_->count; ++number) {
      check_interrupt();
      if (number == name_->number) continue;
      const Path path = Path(path_).replace_filename(name_->of_part(number));
      if (store_.is_file(path)) {
        parts_.push_back({number, store_.open(path, Store::Content::weights)});
        continue;
      }
      files_.complete = false;
      findings_.add(Code::missing_shard, {path.string()},
                    "part {} of {} is missing; finish the download", number, name_->count);
    }
  }

  void check_numbering() {
    bool all_counted = parts_.size() == name_->count;
    u64 total = 0;
    for (const GgufPart& part : parts_) {
      has_key(part, "split.count", name_->count, "its name says");
      has_key(part, "split.no", part.number - 1, "by its name it must be");
      all_counted &= part.contents.header.complete;
      total += part.contents.header.tensors.size();
    }
    for (const GgufPart& part : parts_) {
      if (!all_counted || !has_key(part, "split.tensors.count", total, "the parts have")) break;
    }
  }

  const Store& store_;
  ModelFiles files_;
  const Path& path_;
  std::optional<PartName> name_;
  Findings& findings_;
  std::vector<GgufPart> parts_;
};

}  // namespace

std::string gguf_part_name(std::string_view stem, u64 number, u64 count,
                           std::string_view extension) {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, number, count, extension);
}

Container gguf_row() {
  return {
      .name = "GGUF",
      .extensions = {gguf_extension},
      .starts_like = [](std::string_view start) { return start.starts_with(gguf_magic); },
      .model_of =
          [](const std::string& name) {
            const auto part = parse_part_name(name);
            return part ? part->of_part(1) : name;
          },
      .open =
          [](const Store& store, const Path& path, const OpenOptions& options, Findings& findings,
             ModelFiles& files) {
            files = GgufGathering(store, path, findings).run(options.among_others);
          },
      .is_self_contained = true,
      .has_foreign_name =
          [](const StoredTensor* tensor) {
            return tensor->name == "token_embd.weight" ||
                   contains("." + tensor->name + ".", ".blk.");
          },
  };
}

}  // namespace unquant
