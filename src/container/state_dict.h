// Finding the model's weights in a training checkpoint, which nests them among much else.
#pragma once

#include <functional>

#include "container/container.h"
#include "container/pickle.h"

namespace unquant {

inline constexpr size_t max_state_dict_tensors = 1'000'000;

struct NamedValue {
  std::string_view name;
  PyValue value;
};

/// The number of a tensor's axes; nothing for a value that is no tensor.
using RankOf = std::function<std::optional<size_t>(PyValue)>;

/// For the objects that `torch.save` writes.
std::optional<size_t> rank_of_torch_tensor(PyValue value);

/// The members of a dict that have names. Throws `Error` about `file` if one is there twice.
std::vector<NamedValue> named_members(PyValue dict, const std::string& file);

/// The tensors of the dict at the path `wanted`, or else of the only dict that looks like a model's
/// weights. Notes that dict's path and its other values in `header`. Throws `Error` about `file`.
std::vector<NamedValue> choose_state_dict(PyValue root, const RankOf& rank_of,
                                          const std::optional<std::string>& wanted,
                                          const std::string& file, Header& header);

}  // namespace unquant
