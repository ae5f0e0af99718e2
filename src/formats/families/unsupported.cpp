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
  std::string_view other_sibling{};
};

constexpr std::array telltales = std::to_array<Telltale>({
    {".trellis", "EXL3"},
    {".W_q", "HQQ"},
    {".codebooks", "AQLM", ".codes"},
    {".weight._data", "quanto"},
    {".weight._data._data", "quanto"},
    {".qweight", "SVDQuant (Nunchaku)", ".wscales"},
    {".weight", "SDNQ", ".svd_up", ".scale"},
    {".weight", "NVFP4 with SVDQuant", ".svdquant_lora_a"},
    {".weight", "a run-time input rotation", ".input_rotation"},
    {".B", "Marlin", ".s"},
    {".weight_packed", "Marlin 2:4", ".scale_packed"},
    {".bitmask", "a sparse format", ".compressed"},
});

std::string refusal(const Description& about) {
  return contains(about.metadata_value("quantization_config"), "svdquant") ? "SVDQuant (Nunchaku)"
                                                                           : "";
}

void recognize(Weight& weight) {
  const std::string_view name = weight.codes().name;
  for (const Telltale& telltale : telltales) {
    if (!name.ends_with(telltale.suffix.back())) continue;  // Settles most at once.
    const auto module = weight.module(telltale.suffix);
    const auto lacks = [&](std::string_view part) {
      return !part.empty() && !weight.peek(*module, part);
    };
    if (!module || lacks(telltale.sibling) || lacks(telltale.other_sibling)) continue;
    weight.begin(*module, ".weight");
    weight.refuse(Code::unsupported, "it uses {}, which is not supported; {}", telltale.format,
                  other_release_advice);
  }
}

}  // namespace

Family family() { return {.refusal = refusal, .recognize = recognize}; }

}  // namespace unquant::unsupported
