// Whatever training's containers let through can be read, and gives the same bytes in any chunks.
//
// An input is a byte that chooses the container, and then up to three parts between separators.
// Mutations hardly ever keep a zip archive right, so most parts are pickles that are wrapped here.
#include <algorithm>
#include <numeric>

#include "model/model.h"
#include "require.h"
#include "support/memory_store.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

using Files = std::map<Path, std::string>;

std::string little_endian(u64 value, size_t width) {
  return {reinterpret_cast<const char*>(&value), width};
}

/// An archive of the pickle and four storages, with no checksums.
std::string archive_of(const std::string& pickle) {
  std::string entries;
  std::string directory;
  for (const std::string name : {"a/data.pkl", "a/data/0", "a/data/1", "a/data/2", "a/data/3"}) {
    std::string data(256, '\0');
    std::iota(data.begin(), data.end(), name.back());
    if (entries.empty()) data = pickle;
    const std::string sizes = little_endian(data.size(), 4) + little_endian(data.size(), 4) +
                              little_endian(name.size(), 4);
    directory += fmt::format("PK\x01\x02{0}{1}{2}{3}{4}", std::string(16, '\0'), sizes,
                             std::string(10, '\0'), little_endian(entries.size(), 4), name);
    entries += fmt::format("{}{}{}{}{}", zip_magic, std::string(14, '\0'), sizes, name, data);
  }
  return entries + directory + "PK\x05\x06" + std::string(8, '\0') +
         little_endian(directory.size(), 4) + little_endian(entries.size(), 6);
}

Files files_for(char kind, const std::array<std::string, 3>& parts) {
  const auto& [first, second, third] = parts;
  const auto piece = [](const std::string& sharding) {
    return shard_of({{"a", DType::F32, {2, 3}}}, {{"DCP_SHARDING_INFO", sharding}});
  };
  switch (kind) {
    case 'p': return {{"/m/model.bin", archive_of(first)}};
    case 'd':
      return {{"/m/.metadata", first}, {"/m/__0_0.distcp", second}, {"/m/__1_0.distcp", third}};
    case 'r':
      return {{"/m/model_world_size_2_rank_0.pt", archive_of(first)},
              {"/m/model_world_size_2_rank_1.pt", archive_of(second)}};
    case '2':
    case '3':
      return {{kind == '2' ? "/m/mp_rank_00_model_states.pt"
                           : "/m/zero_pp_rank_0_mp_rank_00_model_states.pt",
               archive_of(first)},
              {"/m/zero_pp_rank_0_mp_rank_00_optim_states.pt", archive_of(second)},
              {"/m/zero_pp_rank_1_mp_rank_00_optim_states.pt", archive_of(third)}};
    case 's': return {{"/m/a1.safetensors", piece(first)}, {"/m/a2.safetensors", piece(second)}};
    case 'l':
      return {{"/m/model.bin", archive_of(first)},
              {"/base/model.bin", archive_of(second)},
              {"/base/config.json", third}};
    default: return {{"/m/model.bin", first}};
  }
}

void check_readable(const Model& model) {
  for (const ModelSet& set : model.sets) {
    for (const OutputTensor& tensor : set.tensors) {
      if (tensor.units() == 0 || tensor.units() > 4 * KiB || tensor.quantized()) continue;
      const DType type = tensor.stored_dtype();
      const View view{&tensor, {type}, tensor.can_be_copied_as(type)};
      const std::string whole = read_whole(view, limits_for(4 * KiB));
      require(whole.size() == element_count(tensor.shape) * dtype_width(type), "all is read");
      require(whole == read_whole(view, limits_for(16)), "chunks do not matter");
    }
  }
}

void check_training(std::string_view input) {
  constexpr std::string_view separator = "\xff--\xff";
  const char kind = input.front();
  input.remove_prefix(1);
  std::array<std::string, 3> parts;
  for (std::string& part : parts) {
    part = input.substr(0, input.find(separator));
    input.remove_prefix(std::min(part.size() + separator.size(), input.size()));
  }

  ModelOptions options;
  options.source.store = std::make_shared<MemoryStore>(files_for(kind, parts));
  if (kind == 'l') options.source.like = "/base";
  Findings findings({.allowed = {Code::unstated_layout, Code::not_in_dense, Code::not_in_reference,
                                 Code::shape_differs}});
  std::unique_ptr<Model> model;
  try {
    model = ModelLoader(options).load("/m", findings);
  } catch (const Error& error) {
    require(error.finding().code == Code::like_mismatch, "a file's faults are findings");
    return;
  }
  if (!findings.failed()) check_readable(*model);
}

}  // namespace
}  // namespace unquant::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) unquant::test::check_training({data, size});
  return 0;
}
