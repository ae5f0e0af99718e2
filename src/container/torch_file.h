// What one call of `torch.save` wrote: its object, and where the values of that object's tensors
// lie. PyTorch's torch/serialization.py and torch/_utils.py define it.
//
//   The zip form     data.pkl is the object, and data/KEY is each storage, a flat array.
//   The older form   five pickles: a magic number, a version, facts about the machine, the object
//                    and the storages' keys. Each storage follows, as a 64-bit count and its data.
//
// A tensor is a view of a storage: an offset, a shape and strides.
#pragma once

#include <unordered_map>

#include "container/assembly.h"
#include "container/pickle.h"

namespace unquant {

/// Whether a file that starts with these `signature_bytes` is in either form.
bool starts_like_torch_file(std::string_view start);

/// The type that a global such as `torch.float32` stands for, if safetensors has it.
std::optional<DType> dtype_of_torch(PyValue type);

/// Whether the value is a tensor of any kind, even one that cannot be read.
bool is_torch_tensor(PyValue value);

/// The shape of a tensor, if it is stated where dense and distributed tensors state it.
std::optional<Shape> torch_shape(PyValue tensor);

/// The attributes of a `DTensor`, which is one rank's part of a tensor; None for any other value.
PyValue dtensor_attributes(PyValue tensor);

struct TorchView {
  DType dtype;
  Piece piece;  ///< At the origin.
  SummedBytes storage;
};

class TorchFile {
 public:
  /// Throws `Error` unless the `length` bytes at `begin` are in one of the two forms.
  TorchFile(const Input& file, u64 begin, u64 length);
  explicit TorchFile(const Input& file) : TorchFile(file, 0, file.size()) {}

  PyValue root() const { return pickle_->root(); }

  /// Any thread may ask. Throws `Error` about the tensor `name`: `unsupported` if it is of a kind
  /// that cannot be read, and another if the file is at fault.
  TorchView view(PyValue tensor, std::string_view name) const;

 private:
  void read_zip_form(u64 begin, u64 length);
  void read_older_form(u64 begin, u64 end);

  const Input& file_;
  std::optional<Pickle> pickle_;
  std::optional<Zip> zip_;
  std::unordered_map<std::string_view, SummedBytes> older_storages_;
};

/// Adds a tensor that is one whole view to `header`.
void add_torch_tensor(Header& header, std::string_view name, const TorchView& view);

/// Runs `add`, which adds a tensor to `header`. If that tensor is of a kind that cannot be read,
/// the header notes it instead, so that it stops only a command that selects it.
void add_if_supported(Header& header, const auto& add) {
  try {
    add();
  } catch (const Error& error) {
    const Finding& finding = error.finding();
    if (finding.code != Code::unsupported || finding.location.tensor.empty()) throw;
    header.unreadable.push_back(finding);
  }
}

[[noreturn]] void refuse_torch_tensor(const Location& location, std::string_view what);

}  // namespace unquant
