// A state dict that `torch.save` wrote: one file, or several that an index lists.

#include <algorithm>

#include "base/text.h"
#include "base/threads.h"
#include "container/state_dict.h"
#include "container/torch_file.h"
#include "container/training.h"

namespace unquant {
namespace {

Header read_torch_tensors(const Input& file, const OpenOptions& options) {
  Header header{.complete = true};
  const TorchFile saved(file);
  const std::vector<NamedValue> tensors = choose_state_dict(
      saved.root(), rank_of_torch_tensor, options.state_dict, file.path(), header);

  // Finding each storage takes a read, which over a network is worth a thread.
  const u64 readers = std::min<u64>(header_readers(file, 1), tensors.size());
  std::vector<Header> shares(readers);
  for_each_in_parallel(readers, readers, [&](u64 reader) {
    Header& share = shares[reader];
    for (size_t i = tensors.size() * reader / readers; i < tensors.size() * (reader + 1) / readers;
         ++i) {
      check_interrupt();
      const NamedValue& member = tensors[i];
      if (!dtensor_attributes(member.value).is(PyValue::Kind::none)) {
        fail(Code::unsupported, {file.path()},
             "it holds one rank's part of {}; name all ranks' files model_world_size_N_rank_K.pt, "
             "and pass their folder",
             quote(member.name));
      }
      add_if_supported(share, [&] {
        add_torch_tensor(share, member.name, saved.view(member.value, member.name));
      });
    }
  });
  for (Header& share : shares) {
    std::ranges::move(share.tensors, std::back_inserter(header.tensors));
    std::ranges::move(share.unreadable, std::back_inserter(header.unreadable));
    std::ranges::move(share.summed, std::back_inserter(header.summed));
  }
  std::ranges::stable_sort(header.tensors, {}, [](const StoredTensor& tensor) {
    return tensor.assembly ? tensor.assembly->pieces().front().offset : tensor.offset;
  });
  return header;
}

Header read_torch_header(const Input& file, const OpenOptions& options, Findings& findings) {
  try {
    return read_torch_tensors(file, options);
  } catch (const Error& error) {
    report_unreadable(error, findings);
    return {};
  }
}

std::optional<std::string> find_torch_weights(std::span<const std::string> names) {
  for (const char* stem : {"pytorch_model", "model", "diffusion_pytorch_model", "consolidated",
                           "pytorch_model_fsdp", "adapter_model"}) {
    for (const char* ending : {".bin.index.json", ".bin"}) {
      if (const std::string name = std::string(stem) + ending; std::ranges::count(names, name) > 0)
        return name;
    }
  }
  return std::nullopt;
}

}  // namespace

Container torch_save_row() {
  return {.name = "torch.save",
          .starts_like = starts_like_torch_file,
          .read_header = read_torch_header,
          .find = find_torch_weights};
}

}  // namespace unquant
