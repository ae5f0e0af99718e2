#include "container/torch_file.h"

#include "base/text.h"
#include "container/safetensors.h"

namespace unquant {
namespace {

using PyKind = PyValue::Kind;

/// The start of the older form's magic number, 0x1950A86A20F9469CFC6C, as a pickle writes it.
constexpr std::string_view older_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9";

/// A view with strides of 0 repeats its values, so a tiny file could claim any size.
constexpr u64 most_repeated_bytes = GiB;

struct TorchType {
  std::string_view name;
  std::string_view storage;  ///< Empty for the newer types, whose storages count bytes.
  DType dtype;
};

constexpr TorchType torch_types[]{
    {"float32", "FloatStorage", DType::F32},
    {"bfloat16", "BFloat16Storage", DType::BF16},
    {"float16", "HalfStorage", DType::F16},
    {"float64", "DoubleStorage", DType::F64},
    {"int64", "LongStorage", DType::I64},
    {"int32", "IntStorage", DType::I32},
    {"int16", "ShortStorage", DType::I16},
    {"int8", "CharStorage", DType::I8},
    {"uint8", "ByteStorage", DType::U8},
    {"bool", "BoolStorage", DType::BOOL},
    {"complex64", "ComplexFloatStorage", DType::C64},
    {"uint16", "", DType::U16},
    {"uint32", "", DType::U32},
    {"uint64", "", DType::U64},
    {"float8_e4m3fn", "", DType::F8_E4M3},
    {"float8_e5m2", "", DType::F8_E5M2},
    {"float8_e8m0fnu", "", DType::F8_E8M0},
    {"float8_e4m3fnuz", "", DType::F8_E4M3FNUZ},
    {"float8_e5m2fnuz", "", DType::F8_E5M2FNUZ},
};

/// The bytes of one of the elements that a storage's id counts; nothing for an unknown class.
std::optional<u64> storage_width(PyValue storage) {
  const std::string_view name = storage.item(1).name();
  if (name == "UntypedStorage") return 1;
  if (name == "ComplexDoubleStorage") return 16;
  if (name == "QInt32Storage") return 4;
  if (name.starts_with('Q')) return 1;
  const auto dtype = dtype_of_torch(storage.item(1));
  return dtype ? std::optional(dtype_width(*dtype)) : std::nullopt;
}

/// The call that rebuilds a tensor, once parameters and attributes are taken off.
struct RebuildCall {
  std::string_view function;
  PyValue arguments;
  std::string_view subclass{};  ///< Empty for a plain tensor.
  PyValue attributes{};
};

RebuildCall rebuild_call(PyValue tensor) {
  constexpr int most_wrappers = 8;
  RebuildCall call{tensor.name(), tensor.arguments()};
  for (int depth = 0; depth < most_wrappers; ++depth) {
    const PyValue first = call.arguments.item(0);
    if (call.function.starts_with("_rebuild_parameter")) {
      call = {first.name(), first.arguments(), call.subclass, call.attributes};
    } else if (call.function.starts_with("_rebuild_from_type")) {
      const std::string_view type = call.arguments.item(1).name();
      const PyValue state = call.arguments.item(3);
      call = {first.name(), call.arguments.item(2), type == "Tensor" ? call.subclass : type,
              state.is(PyKind::tuple) ? state.item(1) : state};
    }
  }
  return call;
}

/// The pickles of the older form do not state their lengths, so ever more is read until one ends.
Pickle next_pickle(const Input& file, u64& at, u64 end) {
  for (u64 size = 4 * KiB;; size = std::min(8 * size, max_pickle_bytes)) {
    Pickle pickle(file.read_text(at, std::min(size, end - at)), file.path());
    at += pickle.length();
    if (pickle.is_whole()) return pickle;
    if (size >= end - at)
      fail(Code::truncated, {file.path()}, "it ends inside a pickle; download or save it again");
    if (size == max_pickle_bytes) {
      fail(Code::limit_exceeded, {file.path()}, "its pickle is over the limit of {} bytes",
           with_commas(max_pickle_bytes));
    }
  }
}

[[noreturn]] void refuse_big_endian(const Input& file) {
  fail(Code::unsupported, {file.path()},
       "it was saved on a big-endian machine; load it in PyTorch, and save it again");
}

}  // namespace

bool starts_like_torch_file(std::string_view start) {
  return start.starts_with(zip_magic) ||
         (start.size() > 2 && start[0] == '\x80' &&
          (start.substr(2).starts_with(older_magic) || start.substr(2).starts_with("\x95\x0d")));
}

std::optional<DType> dtype_of_torch(PyValue type) {
  for (const TorchType& each : torch_types) {
    if (!type.name().empty() && is_one_of(type.name(), {each.name, each.storage}))
      return each.dtype;
  }
  return std::nullopt;
}

bool is_torch_tensor(PyValue value) {
  return value.is(PyKind::record) &&
         (value.name().starts_with("_rebuild_") || value.name().ends_with("Tensor"));
}

std::optional<Shape> torch_shape(PyValue tensor) {
  return rebuild_call(tensor).arguments.item(2).counts();
}

PyValue dtensor_attributes(PyValue tensor) {
  const RebuildCall call = rebuild_call(tensor);
  return call.subclass == "DTensor" ? call.attributes : PyValue();
}

void add_torch_tensor(Header& header, std::string_view name, const TorchView& view) {
  header.summed.push_back(view.storage);
  add_assembled(header, {view.piece.file->path(), std::string(name)}, view.dtype, view.piece.shape,
                {view.piece});
}

void refuse_torch_tensor(const Location& location, std::string_view what) {
  fail(Code::unsupported, location,
       "{} {}, which safetensors cannot hold; --exclude {} leaves it out", quote(location.tensor),
       what, shell_word(location.tensor));
}

TorchFile::TorchFile(const Input& file, u64 begin, u64 length) : file_(file) {
  // A chunk of a distributed checkpoint is always a zip, and is spared a read.
  const std::string start = begin > 0 ? std::string(zip_magic)
                                      : file.read_text(0, std::min(length, impostor_sample_bytes));
  if (start.starts_with(zip_magic)) {
    read_zip_form(begin, length);
  } else if (starts_like_torch_file(start)) {
    read_older_form(begin, begin + length);
  } else {
    fail(Code::not_safetensors, {file.path()}, "{}",
         identify_impostor(start).value_or("this is nothing that torch.save writes"));
  }
}

void TorchFile::read_zip_form(u64 begin, u64 length) {
  const Zip& zip = zip_.emplace(file_, begin, length);
  if (zip.has("constants.pkl")) {
    fail(Code::unsupported, {file_.path()},
         "it is a TorchScript program; load it with torch.jit.load, and save its state_dict()");
  }
  if (!zip.has("data.pkl")) {
    fail(Code::not_safetensors, {file_.path()},
         "this is a zip archive, but not one that torch.save wrote; unpack it first");
  }
  if (!pickle_.emplace(zip.read("data.pkl", max_pickle_bytes), file_.path()).is_whole())
    fail(Code::bad_pickle, {file_.path()}, "its pickle has no end; the file is damaged");
  if (zip.has("byteorder") && zip.read("byteorder", KiB) != "little") refuse_big_endian(file_);
}

void TorchFile::read_older_form(u64 begin, u64 end) {
  u64 at = begin;
  next_pickle(file_, at, end);
  if (next_pickle(file_, at, end).root().count() != 1001)
    fail(Code::not_safetensors, {file_.path()},
         "this is a pickle, but torch.save did not write it");
  if (next_pickle(file_, at, end).root()["little_endian"].integer() == 0) refuse_big_endian(file_);

  // Only its id says how wide a storage's elements are, and so where the next one begins.
  std::unordered_map<std::string_view, PyValue> ids;
  for (const PyValue& id : pickle_.emplace(next_pickle(file_, at, end)).persistent_ids())
    ids.emplace(id.item(2).text().substr(0, KiB), id);
  const Pickle keys = next_pickle(file_, at, end);
  for (const PyValue& key : keys.root().items()) {
    const auto id = ids.find(key.text().substr(0, KiB));
    const auto width = id == ids.end() ? std::nullopt : storage_width(id->second);
    if (!width)
      fail(Code::bad_pickle, {file_.path()}, "the storage {} has no known type", quote(key.text()));
    u64 count = 0;
    if (end - at >= sizeof count) file_.read(at, {reinterpret_cast<u8*>(&count), sizeof count});
    if (end - at < sizeof count || count > (end - at - sizeof count) / *width) {
      fail(Code::truncated, {file_.path()},
           "it ends inside the storage {}; download or save it again", quote(key.text()));
    }
    older_storages_[id->first] = {&file_, at + sizeof count, count * *width};
    at += sizeof count + count * *width;
  }
}

TorchView TorchFile::view(PyValue tensor, std::string_view name) const {
  const Location location{file_.path(), std::string(name)};
  const auto [function, arguments, subclass, attributes] = rebuild_call(tensor);
  const bool states_type = function == "_rebuild_tensor_v3";
  if (!subclass.empty()) refuse_torch_tensor(location, "is a " + quote(subclass));
  if (!states_type && !is_one_of(function, {"_rebuild_tensor", "_rebuild_tensor_v2"}))
    refuse_torch_tensor(location, "is made by " + quote(function));
  const PyValue marks = arguments.item(states_type ? 7 : 6);
  if (marks["neg"].integer() == 1 || marks["conj"].integer() == 1)
    refuse_torch_tensor(location, "is a negated or conjugated view");

  const PyValue id = arguments.item(0);
  const PyValue type = states_type ? arguments.item(6) : id.item(1);
  const auto first = arguments.item(1).count();
  auto shape = arguments.item(2).counts();
  auto strides = arguments.item(3).counts();
  const std::string_view key = id.item(2).text().substr(0, KiB);
  const auto older = older_storages_.find(key);
  // Before PyTorch 0.4, the sixth item of an id could make a storage a view of another.
  if (!id.is(PyKind::stored) || !id.item(5).is(PyKind::none) || !first || !shape || !strides ||
      shape->size() != strides->size() || (!zip_ && older == older_storages_.end()))
    fail(Code::bad_pickle, location, "{} is not a view of any of its storages", quote(name));
  const auto dtype = dtype_of_torch(type);
  if (!dtype) refuse_torch_tensor(location, "has the type " + quote(type.name()));

  const SummedBytes storage = zip_ ? zip_->locate(fmt::format("data/{}", key)) : older->second;
  const u64 width = dtype_width(*dtype);
  const auto bytes = checked_product(*shape, width);
  if (bytes.value_or(UINT64_MAX) > std::max(storage.length, most_repeated_bytes)) {
    fail(Code::limit_exceeded, location, "{} is {}, far more than its storage of {} holds",
         quote(name), shape_text(*shape), human_bytes(storage.length));
  }
  const u64 elements = storage.length / width;
  u64 last = std::min(*first, elements);
  for (size_t axis = 0; axis < shape->size() && *bytes > 0; ++axis) {
    const auto reach = checked_product({&(*strides)[axis], 1}, (*shape)[axis] - 1);
    last = std::min(last + std::min(reach.value_or(elements), elements), elements);
  }
  if (*bytes > 0 && last == elements) {
    fail(Code::bad_pickle, location, "{} reaches past the {} of its storage; the file is damaged",
         quote(name), count_of(storage.length, "byte"));
  }
  Shape origin(shape->size());
  const u64 offset = storage.offset + std::min(*first, elements) * width;
  return {
      *dtype, {&file_, offset, std::move(origin), std::move(*shape), std::move(*strides)}, storage};
}

}  // namespace unquant
