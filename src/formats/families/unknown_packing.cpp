// Packed codes that no family has claimed. They must not reach the output as if they were weights.
#include "formats/weight.h"

namespace unquant::unknown_packing {
namespace {

void refuse_named_codes(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  const std::string_view module = module_of(codes.name);
  if (module.empty() || !is_among(last_component(codes.name), vocabulary().codes)) return;
  weight.begin(module, "weight");
  if (codes.name.ends_with("_packed")) weight.require(module, "weight_scale");
  weight.refuse(Code::unsupported, "no known format packs a weight as {} {}", quote(codes.name),
                codes.type_text());
}

void recognize(Weight& weight) {
  refuse_named_codes(weight);
  const StoredTensor& codes = weight.codes();
  const bool packed_type = is_integer(codes.dtype) || dtype_bits(codes.dtype) < 8;
  const auto module = packed_type && codes.rank() >= 2 ? weight.module(".weight") : std::nullopt;
  if (!module) return;
  for (const char* sibling :
       {".weight_scale", ".weight_scale_inv", ".scale_weight", ".scales", ".scale"}) {
    if (!weight.peek(*module, sibling)) continue;
    weight.begin(codes.name);
    const StoredTensor* scale = weight.take(*module, sibling);
    weight.refuse(Code::unsupported,
                  "no known format has codes of {} with {} {}; is its config missing?",
                  codes.type_text(), quote(scale->name), scale->type_text());
  }
  if (dtype_bits(codes.dtype) <= 32 && (weight.about().declared || weight.spec(*module).labelled)) {
    weight.begin(codes.name);
    weight.refuse(Code::missing_part, "it is packed as {}, but has no scale; is a shard missing?",
                  codes.type_text());
  }
}

}  // namespace

Family family() { return {.recognize = recognize}; }

}  // namespace unquant::unknown_packing
