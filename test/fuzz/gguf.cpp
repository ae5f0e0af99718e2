// Whatever the GGUF header check lets through lies inside the file, and every tensor of a model
// that opens can be read to its end, with or without --like.
#include "container/gguf.h"

#include "architecture/architecture.h"
#include "model/model.h"
#include "require.h"
#include "support/memory_store.h"
#include "support/reading.h"

namespace unquant::test {
namespace {

/// Returns the architecture, if the file is sound.
std::optional<std::string> check_header(const std::string& bytes) {
  const MemoryFile file("fuzz.gguf", bytes);
  Findings findings;
  const GgufHeader contents = read_gguf_header(file, findings);
  u64 end = contents.header.data_offset;
  for (const StoredTensor& tensor : contents.header.tensors) {
    require(tensor.offset <= file.size() && tensor.bytes <= file.size() - tensor.offset,
            "tensors lie in the file");
    require(tensor.elements() * dtype_width(tensor.dtype) == tensor.bytes, "sizes agree");
    if (tensor.bytes == 0) continue;
    require(findings.failed() || tensor.offset >= end, "sound tensors do not overlap");
    end = tensor.offset + tensor.bytes;
  }
  require(findings.failed() || contents.header.complete, "no tensor is left out in silence");
  return findings.failed() ? std::nullopt : std::optional(contents.keys.architecture);
}

void read_model(const std::string& bytes, std::string_view model_type) {
  ModelOptions options;
  options.source.store = std::make_shared<MemoryStore>(std::map<Path, std::string>{
      {"/m.gguf", bytes},
      {"/like/config.json", fmt::format(R"({{"model_type": "{}"}})", model_type)}});
  if (!model_type.empty()) options.source.like = "/like";
  Findings findings({.allowed = {Code::foreign_names}});
  std::unique_ptr<Model> model;
  try {
    model = ModelLoader(options).load("/m.gguf", findings);
  } catch (const Error& error) {
    require(error.finding().code == Code::usage, "only a base without weights ends the run");
    return;
  }
  if (findings.failed()) return;
  for (const OutputTensor& tensor : model->sets.at(0).tensors) {
    const DType type = tensor.quantized() ? DType::BF16 : tensor.stored_dtype();
    try {
      const std::string values =
          read_whole({&tensor, {type}, tensor.can_be_copied_as(type)}, limits_for(16 * KiB));
      require(values.size() == element_count(tensor.shape) * dtype_width(type),
              "a tensor has the values that its shape says");
    } catch (const Error& error) {
      require(error.finding().code == Code::bad_scale, "only a scale can fail in reading");
    }
  }
}

}  // namespace
}  // namespace unquant::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string bytes(data, size);
  const auto name = unquant::test::check_header(bytes);
  if (!name) return 0;
  unquant::test::read_model(bytes, "");
  for (const unquant::Architecture& architecture : unquant::architectures()) {
    if (!architecture.gguf || !architecture.gguf->has_name(*name)) continue;
    const std::string_view text_type = architecture.text_type;
    unquant::test::read_model(bytes, text_type.empty() ? architecture.model_type : text_type);
  }
  return 0;
}
