// Formats that are known but not decoded. Copying their tensors through would give a broken model,
// so each is refused by name.
#include <array>

#include "formats/weight.h"

namespace unquant::unsupported {
namespace {

struct Telltale {
  std::string_view suffix;
  std::string_view format;
  std::string_view sibling{};  ///< Must be there too, where the suffix alone is a common word.
};

constexpr std::array telltales = std::to_array<Telltale>({
    {".trellis", "EXL3"},
    {".W_q", "HQQ"},
    {".codebooks", "AQLM", ".codes"},
    {".weight._data", "quanto"},
    {".weight._data._data", "quanto"},
    {".weight:qdata", "torchao"},
    {"._weight_qdata", "torchao"},
    {".qweight", "SVDQuant", ".wscales"},
    {".weight", "NVFP4 with SVDQuant", ".svdquant_lora_a"},
    {".weight", "a run-time input rotation", ".input_rotation"},
    {".B", "Marlin", ".s"},
    {".weight_packed", "Marlin 2:4", ".scale_packed"},
    {".bitmask", "a sparse format", ".compressed"},
});

std::string refusal(const Description& about) {
  if (contains(about.metadata_value("quantization_config"), "svdquant")) return "SVDQuant";
  return about.metadata.contains("tensor_names") ? "torchao" : "";
}

void recognize(Weight& weight) {
  const std::string_view name = weight.codes().name;
  for (const Telltale& telltale : telltales) {
    if (!name.ends_with(telltale.suffix.back())) continue;  // Settles most at once.
    const auto module = weight.module(telltale.suffix);
    if (!module || (!telltale.sibling.empty() && !weight.peek(*module, telltale.sibling))) continue;
    weight.begin(*module, ".weight");
    weight.refuse(Code::unsupported, "it uses {}, which is not supported", telltale.format);
  }
}

}  // namespace

Family family() {
  return {.keys = {.harmless = {"quant_type", "quant_type_kwargs",
                                "include_input_output_embeddings", "untie_embedding_weights"}},
          .refusal = refusal,
          .recognize = recognize};
}

}  // namespace unquant::unsupported
