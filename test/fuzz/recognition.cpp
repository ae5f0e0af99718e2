// Recognition never crashes, never loses a tensor without a word, and gives recipes that decode to
// the same bytes however they are cut up.
//
// Random bytes are no checkpoint, so the input is a list of choices: some valid layouts, faults to
// put into their names, types, shapes and descriptors, and pieces of a config.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>

#include "model/model.h"
#include "recognition_inputs.h"
#include "require.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

constexpr u64 most_elements = 1 << 16;

class Mutator {
 public:
  explicit Mutator(FuzzedDataProvider& input) : input_(input) {}

  u64 below(u64 end) { return input_.ConsumeIntegralInRange<u64>(0, end - 1); }
  const auto& one_of(const auto& choices) { return choices[below(std::size(choices))]; }

  std::vector<TensorData> tensors() {
    std::vector<TensorData> all;
    for (u64 count = 1 + below(3); count > 0; --count) {
      const std::string module(one_of(modules));
      const auto layouts = layouts_of(1 + below(3), 8 * (1 + below(20)), 32 * (1 + below(5)));
      for (TensorData tensor : one_of(layouts)) {
        tensor.name.insert(0, module);
        all.push_back(std::move(tensor));
      }
    }
    for (u64 count = below(5); count > 0 && !all.empty(); --count) spoil(all, below(all.size()));

    std::set<std::string> names;
    std::erase_if(all, [&](const TensorData& tensor) {
      return checked_product(tensor.shape).value_or(UINT64_MAX) > most_elements ||
             !names.insert(tensor.name).second;
    });
    for (TensorData& tensor : all) {
      const u64 size = element_count(tensor.shape) * dtype_bits(tensor.dtype) / 8;
      while (tensor.bytes.size() < size)
        tensor.bytes += static_cast<char>(0x31 + tensor.bytes.size() % 11);
      tensor.bytes.resize(size);
    }
    return all;
  }

  std::string config() {
    std::vector<std::string> settings;
    for (u64 count = below(5); count > 0; --count) settings.emplace_back(one_of(setting_pieces));
    if (below(4) == 1)
      settings.push_back(
          fmt::format(R"("{}": {})", one_of(setting_keys), input_.ConsumeRandomLengthString(24)));
    return fmt::format(R"({{{}, "quantization_config": {{{}}}}})", one_of(model_pieces),
                       join(settings));
  }

  Metadata metadata(const std::vector<TensorData>& tensors) {
    Metadata metadata{{"format", "pt"}};
    if (below(4) == 1) metadata.insert(one_of(metadata_pieces));
    describe_subclasses(tensors, metadata);
    return metadata;
  }

  FormatOptions options() {
    FormatOptions options;
    if (below(4) == 1) {
      const auto sides = split(one_of(vocabulary().assumptions), '=');
      options.assumptions.emplace(sides[0], sides[1]);
    }
    if (below(8) == 1) options.block_size = {1 + below(64), 1 + below(64)};
    if (below(8) == 1) options.pairs.push_back({"*.weight", "*.weight_scale"});
    return options;
  }

 private:
  void describe_subclasses(const std::vector<TensorData>& tensors, Metadata& metadata) {
    constexpr std::string_view marker = "._weight_";
    std::map<std::string, std::vector<std::string>> parts;
    for (const TensorData& tensor : tensors) {
      const size_t at = tensor.name.find(marker);
      if (at == std::string::npos || below(16) == 1) continue;
      parts[tensor.name.substr(0, at) + ".weight"].push_back(
          '"' + tensor.name.substr(at + marker.size()) + '"');
    }
    for (const auto& [weight, names] : parts) {
      metadata["tensor_names"] = "[]";
      std::string& text = metadata[weight];
      text = fmt::format(R"({{{}, "_tensor_data_names": [{}]}})", one_of(subclass_pieces),
                         join(names));
      if (below(4) == 1) text[below(text.size())] = one_of(std::string_view("0123456789[]{} ,-a"));
    }
  }

  void spoil(std::vector<TensorData>& all, size_t victim) {
    TensorData& tensor = all[victim];
    Shape& shape = tensor.shape;
    switch (below(8)) {
      case 0: all.erase(all.begin() + static_cast<std::ptrdiff_t>(victim)); break;
      case 1: tensor.dtype = static_cast<DType>(below(static_cast<u64>(DType::U64) + 1)); break;
      case 2:
        shape.insert(shape.begin() + static_cast<std::ptrdiff_t>(below(shape.size() + 1)),
                     below(4));
        break;
      case 3: shape.resize(below(shape.size() + 1)); break;
      case 4:
        if (!shape.empty())
          shape[below(shape.size())] = below(8) == 1 ? u64{1} << below(64) : below(200);
        break;
      case 5: tensor.name = std::string(module_of(tensor.name)).append(one_of(part_names)); break;
      case 6:
        all.push_back({std::string(module_of(tensor.name)).append(one_of(part_names)),
                       tensor.dtype,
                       shape,
                       {}});
        break;
      default:
        tensor.bytes.replace(below(tensor.bytes.size() + 1), 4,
                             input_.ConsumeRandomLengthString(16));
    }
  }

  FuzzedDataProvider& input_;
};

/// The bytes, or nothing if the data is bad. A bad scale is an error in whichever slice has it.
std::optional<std::string> try_reading(const View& view, u64 memory) {
  try {
    return read_whole(view, limits_for(memory));
  } catch (const Error& error) {
    require(info(error.finding().code).topic == Topic::data, "only bad data stops a recipe");
    return std::nullopt;
  }
}

void check_set(const ModelSet& set, bool accepted) {
  std::set<const StoredTensor*> accounted(set.dropped.begin(), set.dropped.end());
  std::set<std::string_view> names;
  for (const OutputTensor& tensor : set.tensors) {
    for (const StoredTensor* part : tensor.parts()) accounted.insert(part);
    require(names.insert(tensor.name).second || !accepted, "dense names are unique");
    if (!tensor.quantized()) continue;
    require(tensor.units() == element_count(tensor.shape), "a recipe fills its tensor");
    const View view{&tensor, {DType::BF16}};
    require(try_reading(view, MiB) == try_reading(view, 700), "cutting changes no byte");
  }
  require(!accepted || accounted.size() == set.weights->own_count,
          "each stored tensor is used or dropped");
}

void check_checkpoint(FuzzedDataProvider& input) {
  Mutator mutator(input);
  const std::vector<TensorData> tensors = mutator.tensors();
  std::map<Path, std::string> files{
      {"/m/model.safetensors", shard_of(tensors, mutator.metadata(tensors))}};
  if (mutator.below(8) != 1) files["/m/config.json"] = mutator.config();
  ModelOptions options;
  options.source.store = std::make_shared<MemoryStore>(std::move(files));
  options.formats = mutator.options();

  Findings findings;
  const auto model = ModelLoader(options).load("/m", findings);
  for (const ModelSet& set : model->sets) check_set(set, !findings.failed());
}

}  // namespace
}  // namespace unquant::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const unquant::u8* data, size_t size) {
  FuzzedDataProvider input(data, size);
  unquant::test::check_checkpoint(input);
  return 0;
}
