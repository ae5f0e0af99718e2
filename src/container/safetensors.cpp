#include "container/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "base/json.h"
#include "base/json_document.h"
#include "base/json_writer.h"

namespace unquant {

std::optional<std::string_view> identify_impostor(std::string_view start) {
  if (start.empty()) return "the file is empty; download it again";
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return "the file is zero-filled: space was reserved, but the download never arrived";
  }
  if (start.starts_with("GGUF")) return "this is a GGUF file, not safetensors; rename it to .gguf";
  if (start.starts_with("PK\x03\x04")) {
    return "this is a zip archive, not safetensors; if torch.save wrote it, rename it to .pt";
  }
  // A header length can start with these two bytes too, but its top half is zero.
  const bool small_number =
      start.size() >= 8 && start.substr(4, 4) == std::string_view("\0\0\0\0", 4);
  const bool framed = start.size() > 2 && start[2] == '\x95';
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 &&
      (!small_number || framed)) {
    return "this is a Python pickle, not safetensors; if torch.save wrote it, rename it to .pt";
  }
  if (contains(start.substr(0, 8), std::string_view("\0", 1))) return std::nullopt;

  start = without_leading_space(without_mark(start));
  if (is_lfs_pointer(start)) {
    return "this is a Git LFS pointer, not the weights; run 'git lfs pull'";
  }
  if (start.starts_with('<')) {
    return "this is an HTML or XML page, not the weights; check the download's URL and login";
  }
  if (start.starts_with('{')) {
    return "this is JSON text, probably a server's error page; check the download's URL and login";
  }
  if (start.size() >= 8 && std::ranges::all_of(start, [](char c) {
        return (c >= ' ' && c <= '~') || is_json_space(c);
      })) {
    return "this is plain text, perhaps a server's error message; read it, and download again";
  }
  return std::nullopt;
}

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
  return bytes_of_number(length) + text;
}

namespace {

using simdjson::SUCCESS;
using simdjson::dom::element;

constexpr u64 length_bytes = 8;

std::string read_header_text(const Input& file) {
  const Location location{file.path()};
  const std::string start = file.read_start(impostor_sample_bytes);
  u64 length = 0;
  std::memcpy(&length, start.data(), std::min<u64>(start.size(), length_bytes));

  const bool fits = file.size() >= length_bytes && length <= file.size() - length_bytes;
  if (!fits || length == 0 || length > max_header_bytes) {
    if (const auto what = identify_impostor(start))
      fail(Code::not_safetensors, location, "{}", *what);
  }
  if (file.size() < length_bytes) {
    fail(Code::truncated, location, "only {} long, too short for a header; download it again",
         count_of(file.size(), "byte"));
  }
  if (length > max_header_bytes) {
    fail(Code::limit_exceeded, location,
         "the header claims {} bytes, over the limit of {}; this may not be a safetensors file",
         with_commas(length), with_commas(max_header_bytes));
  }
  if (!fits) {
    fail(Code::truncated, location, "the file ends inside its header, {} short; download it again",
         count_of(length + length_bytes - file.size(), "byte"));
  }
  return file.read_text(length_bytes, length);
}

class HeaderParser : HeaderChecker {
 public:
  HeaderParser(const Input& file, Findings& findings) : HeaderChecker(file, findings) {}

  Header parse() {
    std::string text = read_header_text(file_);
    header_.data_offset = length_bytes + text.size();
    check_text(text);

    const JsonDocument document(std::move(text), JsonSyntax::strict, file_.path(),
                                Code::invalid_json);
    simdjson::dom::object root;
    if (document.root().get(root) != SUCCESS) {
      fail(Code::invalid_json, {file_.path()}, "the header is not a JSON object");
    }
    if (document.reaches_depth_limit()) {  // The reference reader stops one level sooner.
      fail(Code::limit_exceeded, {file_.path()}, "the header's JSON reaches the limit of {} levels",
           max_json_depth);
    }
    const bool unique = document.check_unique_keys(findings_);

    header_.complete = ranges_known_ = unique;
    for (const auto member : root) {
      if (member.key == "__metadata__") {
        parse_metadata(member.value);
      } else if (const size_t known = untyped_.size(); !parse_entry(member.key, member.value)) {
        header_.complete = false;
        ranges_known_ &= untyped_.size() > known;
      }
    }
    check_tiling();
    if (!unique) header_.tensors.clear();
    return std::move(header_);
  }

 private:
  void check_text(std::string_view text) {
    if (text.size() > hub_header_bytes) {
      report(Code::large_header, {},
             "the header has {} bytes, and the Hub's client reads at most {}; use more shards",
             with_commas(text.size()), with_commas(hub_header_bytes));
    }
    if (text.find_first_not_of(json_space) != 0) {
      report(Code::leading_space, {},
             "white space comes before the header's '{{', which some readers refuse");
    }
    if (text.ends_with('\0')) {
      fail(Code::invalid_json, {file_.path()},
           "the header is padded with zero bytes; only spaces may follow the JSON");
    }
  }

  void parse_metadata(element value) {
    if (value.is_null()) return;
    simdjson::dom::object members;
    if (value.get(members) != SUCCESS) {
      report(Code::bad_metadata, {}, "__metadata__ must be an object of strings");
      return;
    }
    for (const auto member : members) {
      std::string_view text;
      if (member.value.get(text) == SUCCESS) {
        header_.metadata.emplace(member.key, text);
      } else {
        report(Code::bad_metadata, {}, "the metadata value of {} is not a string; put it in quotes",
               quote(member.key));
      }
    }
    if (members["format"].error() != SUCCESS) {
      report(Code::missing_format, {},
             "__metadata__ has no 'format', so transformers 4 refuses the file; add format: pt");
    }
  }

  bool parse_entry(std::string_view name, element value) {
    simdjson::dom::object fields;
    if (value.get(fields) != SUCCESS) {
      return report(Code::bad_entry, name,
                    "tensor {} is not an object with dtype, shape and data_offsets", quote(name));
    }
    std::vector<std::string> unknown;
    for (const auto field : fields) {
      if (!is_one_of(field.key, {"dtype", "shape", "data_offsets"}))
        unknown.push_back(quote(field.key));
    }
    if (!unknown.empty()) {
      report(Code::unknown_field, name, "tensor {} has fields that readers ignore: {}", quote(name),
             first_few(unknown));
    }

    StoredTensor tensor;
    tensor.name = name;
    tensor.file = &file_;
    const bool has_dtype = parse_dtype(fields, tensor);
    const bool has_shape = parse_numbers(fields, "shape", name, tensor.shape);
    const bool has_offsets = parse_numbers(fields, "data_offsets", name, offsets_);
    if (!has_offsets || !parse_range(tensor)) return false;
    if (!has_dtype || !has_shape) {
      untyped_.push_back(std::move(tensor));
      return false;
    }
    if (!check_size(tensor)) return false;

    if (tensor.bytes > 0 && tensor.offset % dtype_width(tensor.dtype) != 0) {
      report(Code::misaligned, name,
             "tensor {} ({}) starts at byte {}, so loaders that map the file must copy it; "
             "unquant convert aligns it",
             quote(name), dtype_name(tensor.dtype), tensor.offset);
    }
    header_.tensors.push_back(std::move(tensor));
    return true;
  }

  bool parse_dtype(simdjson::dom::object fields, StoredTensor& tensor) {
    std::string_view text;
    if (fields["dtype"].get(text) != SUCCESS) {
      return report(Code::bad_entry, tensor.name, "tensor {} has no dtype string",
                    quote(tensor.name));
    }
    if (text == "F8_E4M3FN") {
      report(Code::dtype_spelling, tensor.name,
             "tensor {} spells F8_E4M3 as F8_E4M3FN, which the reference reader refuses",
             quote(tensor.name));
      text = "F8_E4M3";
    }
    const auto dtype = dtype_from_name(text);
    if (!dtype) {
      return report(Code::unknown_dtype, tensor.name, "tensor {} has the unknown dtype {}",
                    quote(tensor.name), quote(text));
    }
    tensor.dtype = *dtype;
    return true;
  }

  bool parse_numbers(simdjson::dom::object fields, std::string_view key, std::string_view name,
                     std::vector<u64>& numbers) {
    simdjson::dom::array items;
    if (fields[key].get(items) != SUCCESS) {
      return report(Code::bad_entry, name, "tensor {} has no {} array", quote(name), key);
    }
    if (items.size() > max_rank) {
      return report(Code::limit_exceeded, name, "the {} of tensor {} is over the limit of {} items",
                    key, quote(name), max_rank);
    }
    numbers.clear();
    numbers.reserve(items.size());
    for (const element item : items) {
      if (item.get(numbers.emplace_back()) == SUCCESS) continue;
      return report(Code::bad_entry, name,
                    "the {} of tensor {} must hold plain non-negative 64-bit integers", key,
                    quote(name));
    }
    return true;
  }

  bool parse_range(StoredTensor& tensor) {
    if (offsets_.size() != 2 || offsets_[1] < offsets_[0]) {
      return report(Code::bad_entry, tensor.name,
                    "tensor {} has data_offsets {}; they must be a start and an end, in order",
                    quote(tensor.name), shape_text(offsets_));
    }
    if (offsets_[1] > UINT64_MAX - header_.data_offset) {
      return report(Code::size_overflow, tensor.name, "the end of tensor {} overflows 64 bits",
                    quote(tensor.name));
    }
    tensor.offset = header_.data_offset + offsets_[0];
    tensor.bytes = offsets_[1] - offsets_[0];
    return true;
  }

  bool check_size(const StoredTensor& tensor) {
    const auto bits = checked_product(tensor.shape, dtype_bits(tensor.dtype));
    if (!bits) {
      return report(Code::size_overflow, tensor.name,
                    "the size of tensor {}, {}, overflows 64 bits", quote(tensor.name),
                    tensor.type_text());
    }
    if (*bits % 8 != 0) {
      return report(Code::size_mismatch, tensor.name, "tensor {}, {}, does not fill whole bytes",
                    quote(tensor.name), tensor.type_text());
    }
    if (*bits / 8 != tensor.bytes) {
      return report(Code::size_mismatch, tensor.name,
                    "tensor {}, {}, needs {} but its data_offsets span {}", quote(tensor.name),
                    tensor.type_text(), count_of(*bits / 8, "byte"), with_commas(tensor.bytes));
    }
    return true;
  }

  /// The tensors must cover the data exactly. A gap proves nothing once a range is in doubt.
  void check_tiling() {
    const auto place_of = [](const StoredTensor& t) { return std::tie(t.offset, t.bytes, t.name); };
    auto& tensors = header_.tensors;
    std::ranges::sort(tensors, {}, place_of);
    std::ranges::sort(untyped_, {}, place_of);
    std::vector<std::reference_wrapper<const StoredTensor>> entries;
    std::ranges::merge(tensors, untyped_, std::back_inserter(entries), {}, place_of, place_of);

    u64 end = header_.data_offset;
    std::string_view last;
    for (const StoredTensor& tensor : entries) {
      if (tensor.offset < end) {
        report(Code::overlap, tensor.name,
               "tensor {} starts inside tensor {}; each needs bytes of its own", quote(tensor.name),
               quote(last));
      } else if (tensor.offset > end && ranges_known_) {
        report(Code::hole, tensor.name, "no tensor owns the {} before tensor {}",
               count_of(tensor.offset - end, "byte"), quote(tensor.name));
      }
      if (tensor.offset + tensor.bytes > end) {
        end = tensor.offset + tensor.bytes;
        last = tensor.name;
      }
    }

    if (end > file_.size()) {
      report_truncated(end);
      std::erase_if(tensors, [&](const auto& t) { return t.offset + t.bytes > file_.size(); });
      header_.complete = false;
    } else if (end < file_.size() && ranges_known_) {
      report(Code::trailing_bytes, {},
             "the last tensor is followed by {}, as when a resumed download appends twice; "
             "download it again",
             count_of(file_.size() - end, "trailing byte"));
    }
  }

  Header header_;
  std::vector<StoredTensor> untyped_;  // Entries of which only the range is sound.
  bool ranges_known_ = true;
  std::vector<u64> offsets_;
};

}  // namespace

Container safetensors_row() {
  const auto starts_like = [](std::string_view start) {
    // A length that fits in 32 bits, and then JSON.
    return start.size() == signature_bytes && start.substr(4, 4) == std::string(4, '\0') &&
           (start[8] == '{' || is_json_space(start[8]));
  };
  return {"safetensors",
          {".safetensors", ".sft"},
          starts_like,
          [](const Input& file, const OpenOptions&, Findings& findings) {
            return read_header(file, findings);
          }};
}

Header read_header(const Input& file, Findings& findings) {
  return reporting_errors(findings, [&] { return HeaderParser(file, findings).parse(); });
}

}  // namespace unquant
