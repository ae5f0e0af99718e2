// bitsandbytes. In 4 bits, blocks run over the flattened weight, across the ends of its rows.
//
//   X                                   [N*K/2, 1]   nibbles, high first; U8 or any float type
//   X.quant_state.bitsandbytes__nf4     U8           JSON with the shape and block size; or __fp4
//   X.quant_map                         F32 [16]
//   X.absmax                            F32 [blocks], or U8 codes if nested
//   X.nested_absmax, .nested_quant_map  F32, if nested
//
//   W = quant_map[q] * absmax
//   if nested, absmax = nested_quant_map[code] * nested_absmax + offset
//
// LLM.int8 has P.weight, I8 [N, K], and P.SCB, F32 [N]:  W = (q * SCB[n]) * (1/127).
//
// Defined by bitsandbytes-foundation/bitsandbytes, bitsandbytes/functional.py.
#include <algorithm>

#include "formats/descriptors.h"
#include "formats/weight.h"

namespace unquant::bitsandbytes {
namespace {

/// Adds the absmax scales to the recipe. Returns whether they are nested (quantized themselves).
bool add_block_scales(Weight& weight, const Json& state, u64 block) {
  const std::string& name = weight.codes().name;
  const u64 blocks = ceil_div(weight.recipe.columns, block);
  const StoredTensor& absmax = weight.require(name, ".absmax");
  weight.set_scales(absmax, {1, block}).dtype = absmax.dtype;
  if (!state.has("nested_blocksize") && !weight.peek(name, ".nested_absmax")) {
    weight.expect(absmax, is_dense_float, {blocks});
    return false;
  }
  const StoredTensor& outer_scales = weight.require(name, ".nested_absmax");
  const StoredTensor& codebook = weight.require(name, ".nested_quant_map");
  const auto outer_block = state["nested_blocksize"].count();
  const auto offset = state["nested_offset"].number();
  if (!outer_block || !offset)
    weight.refuse(Code::bad_layout, "its quant_state lacks nested_blocksize or nested_offset");
  weight.expect(absmax, is_dtype<DType::U8>, {blocks});
  weight.expect(outer_scales, is_dense_float, {ceil_div(blocks, *outer_block)});
  weight.expect(codebook, is_dense_float, {256});
  weight.recipe.add_vector(Role::scale_codebook, codebook);
  Parameter& outer = weight.recipe.add_vector(Role::outer_scale, outer_scales);
  outer.block = *outer_block;
  outer.constant = static_cast<float>(*offset);
  return true;
}

void recognize_4_bit(Weight& weight, std::string_view kind) {
  const StoredTensor& codes = weight.codes();
  weight.begin(codes.name);
  const Json state =
      read_json(weight.require(codes.name, fmt::format(".quant_state.bitsandbytes__{}", kind)));
  const StoredTensor& codebook = weight.require(codes.name, ".quant_map");
  weight.expect(codebook, is_dense_float, {16});

  Shape shape;
  for (const Json& size : state["shape"].items()) shape.push_back(size.count().value_or(0));
  const u64 elements = checked_product(shape).value_or(0);
  const auto block = state["blocksize"].count();
  if (!block || shape.empty() || shape.size() > max_rank || elements == 0 ||
      ceil_div(elements, 2) != codes.bytes) {
    weight.refuse(Code::bad_layout, "its quant_state (shape {}) does not describe {}",
                  shape_text(shape), count_of(codes.bytes, "byte"));
  }

  weight.set_rows({Element::table, Packing::high_first, 4}, {elements});
  weight.shape = shape;
  const bool nested = add_block_scales(weight, state, *block);
  weight.recipe.add_vector(Role::codebook, codebook);
  weight.recipe.format =
      fmt::format("bitsandbytes {}, block {}{}", kind, *block, nested ? ", nested" : "");
  if (!weight.about().is_conv1d(weight.module(".weight").value_or(""))) return;
  if (shape.size() != 2 || shape[1] % 2 != 0)
    weight.refuse(Code::unsupported, "a Conv1D weight of odd width is not supported");
  reshape(weight.recipe, shape[0], shape[1]);
  weight.transpose();
}

void recognize_8_bit(Weight& weight, std::string_view module) {
  const StoredTensor& codes = weight.codes();
  weight.begin(codes.name);
  const StoredTensor* format = weight.take(module, ".weight_format");
  const StoredTensor& scales = weight.require(module, ".SCB");
  if (format && !all_zero(*format))
    weight.refuse(Code::unsupported, "its weight_format is a GPU tiling, which is not supported");
  if (codes.rank() != 2)
    weight.refuse(Code::bad_layout, "LLM.int8 codes cannot be {}", codes.type_text());
  weight.expect(scales, is_dense_float, {codes.shape[0]});

  weight.set_rows({Element::signed_byte, Packing::stream, 8}, codes.shape);
  if (weight.about().is_conv1d(module)) weight.transpose();
  weight.set_scales(scales, {1, whole_axis});
  weight.recipe.format = "bitsandbytes int8";
  // The library multiplies by 1/127 last; folding that into the scale would change the last bit.
  weight.recipe.factor = 1.0F / 127;
}

/// Whether this float column has the type that bnb_4bit_quant_storage gives to packed bytes.
bool looks_packed(const Weight& weight) {
  const StoredTensor& codes = weight.codes();
  return codes.shape[0] > 1 && codes.name.ends_with(".weight") &&
         parse_output_type(weight.about().word("bnb_4bit_quant_storage")) == codes.dtype;
}

void recognize(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  if (codes.dtype == DType::I8) {
    const auto module = weight.module(".weight");
    if (module && (weight.peek(*module, ".SCB") || weight.about().method == "bitsandbytes"))
      return recognize_8_bit(weight, *module);
  }
  // The packed bytes may be labelled as any type, so only the siblings tell.
  if (codes.rank() != 2 || std::min(codes.shape[0], codes.shape[1]) != 1) return;
  const auto has = [&](const char* part) {
    return weight.peek(codes.name, part) || weight.is_lost(codes.name, part);
  };
  if (has(".quant_state.bitsandbytes__fp4")) return recognize_4_bit(weight, "fp4");
  if (has(".quant_state.bitsandbytes__nf4") || has(".absmax") || has(".quant_map") ||
      looks_packed(weight))
    recognize_4_bit(weight, "nf4");
}

std::optional<std::string> owner_of(const Scope& /*scope*/, const StoredTensor& tensor) {
  return tensor.name.ends_with(".weight.absmax") ? strip_suffix(tensor.name, ".absmax")
                                                 : std::nullopt;
}

u64 bytes_inspected(const Description& /*about*/, const StoredTensor& tensor) {
  const std::string_view part = last_component(tensor.name);
  return part.starts_with("bitsandbytes__") || part == "weight_format" ? 4 * KiB : 0;
}

}  // namespace

Family family() {
  return {
      .name = "bitsandbytes",
      .summary = "NF4, FP4 and LLM.int8",
      .methods = {"bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"},
      .method_keys = {"load_in_4bit", "load_in_8bit"},
      .keys = {.read = {"load_in_4bit", "load_in_8bit"},
               .harmless = {"_load_in_*", "llm_int8_*", "bnb_4bit_*"},
               .values = {{{"format", "checkpoint_format"},
                           {"nf4", "fp4", "int8", "bitsandbytes"}}}},
      .parts = {"SCB"},
      .part_suffixes = {".nested_absmax", ".nested_quant_map", ".quant_map",
                        ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"},
      .bytes_inspected = bytes_inspected,
      .recognize = recognize,
      .owner_of = owner_of,
  };
}

}  // namespace unquant::bitsandbytes
