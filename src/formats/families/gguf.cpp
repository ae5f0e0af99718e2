// GGUF, whose header states the type of every tensor. Its block types need no other tensors:
//
//   X.weight        blocks along each row, with their scales inside; see kernels/blocks
//   X.scale         beside NVFP4 only: F32, one value or one for each expert
//   X.input_scale   likewise, and of use only at run time
//
//   W = code * (block's scale * X.scale)
//
// ComfyUI-GGUF's converter flattens a tensor whose rows are no whole blocks, and keeps its shape in
// the key comfy.gguf.orig_shape.NAME.
//
// Defined by ggml-org/llama.cpp, ggml/src/ggml-common.h, and city96/ComfyUI-GGUF, tools/convert.py.
#include "formats/gguf/original.h"
#include "formats/weight.h"
#include "kernels/blocks/blocks.h"

namespace unquant::gguf {
namespace {

bool is_gguf(const WeightSet& set) { return set.container->name == "GGUF"; }

bool is_nvfp4(const StoredTensor* tensor) {
  return tensor && tensor->blocks && tensor->blocks->kind == BlockKind::NVFP4;
}

/// Whether this is the scale of an NVFP4 weight. Beside other types, such a name is a parameter.
bool serves_nvfp4_weight(const Weight& weight) {
  const std::string& name = weight.codes().name;
  return ends_with_any(name, {".scale", ".input_scale"}) &&
         is_nvfp4(weight.peek(module_of(name), "weight"));
}

void set_blocks(Weight& weight) {
  const StoredTensor& codes = weight.codes();
  weight.set_rows(coding_of(*codes.blocks), codes.value_shape());
  weight.recipe.format = codes.blocks->name;
  const auto module = weight.module(".weight");
  if (!module || !is_nvfp4(&codes)) return;
  weight.drop(weight.peek(*module, ".input_scale"));
  if (const StoredTensor* scale = weight.take(*module, ".scale"))
    weight.add_matrix_values(Role::scale, *scale);
}

void restore_shape(Weight& weight, const ModelKeys& keys) {
  const std::string key = "comfy.gguf.orig_shape." + weight.name;
  const ModelKeys::Value* stated = keys.find(key);
  if (!stated) return;
  if (!stated->integers || std::ranges::any_of(*stated->integers, [](i64 n) { return n < 0; }))
    weight.refuse(Code::bad_layout, "the key {} is not a shape", quote(key));
  const Shape shape(stated->integers->begin(), stated->integers->end());
  if (checked_product(shape) != element_count(weight.shape)) {
    weight.refuse(Code::bad_layout, "it is stored as {}, but the key {} gives it the shape {}",
                  shape_text(weight.shape), quote(key), shape_text(shape));
  }
  weight.shape = shape;
}

/// ComfyUI-GGUF's converter takes the codes of a scaled FP8 file for values, and copies their
/// scales beside them. It may then have quantized those codes again.
void refuse_if_scale_was_left(Weight& weight) {
  const auto module = weight.module(".weight");
  if (!module) return;
  for (const char* ending : {".scale_weight", ".weight_scale", ".weight_scale_inv"}) {
    const StoredTensor* scale = weight.scope().weights.find(fmt::format("{}{}", *module, ending));
    if (!scale) continue;
    weight.refuse(Code::orphan_scale,
                  "{} lies beside it, so the GGUF was made from FP8 codes without their scales; "
                  "convert the FP8 file that it was made from",
                  quote(scale->name));
  }
}

/// Claims a GGUF's plain tensors too, so that no other family reads anything into their names.
void recognize(Weight& weight) {
  const WeightSet& weights = weight.scope().weights;
  if (!is_gguf(weights) || serves_nvfp4_weight(weight)) return;
  const StoredTensor& codes = weight.codes();
  weight.begin(codes.name);
  refuse_if_scale_was_left(weight);
  if (codes.blocks) {
    set_blocks(weight);
  } else {
    weight.recipe = plain_recipe(codes);
    weight.recipe.coding.bits = dtype_bits(codes.dtype);  // Integers have no coding of their own.
    weight.shape = codes.shape;
  }
  restore_shape(weight, weights.keys);
}

void restore(const Description& about, Recognition& found, const Policy& policy) {
  const WeightSet& weights = about.weights;
  if (!is_gguf(weights)) return;
  const auto has = [&](DType dtype) {
    return std::ranges::count(weights.tensors, dtype, &StoredTensor::dtype) > 0;
  };
  found.prefers_f16 = weights.config.dtype() != DType::BF16 && has(DType::F16) && !has(DType::BF16);

  // With damaged files or a bad config, restoring would only repeat those faults less clearly.
  if (weights.extent == WeightSet::Extent::whole &&
      (!weights.has_original || weights.config.model.is_object()))
    restore_tensors(found, weights, policy);
}

}  // namespace

Family family() {
  return {
      .name = "GGUF",
      .summary = "Q1_0 to Q8_0, K-quants, IQ, TQ, MXFP4 and NVFP4; split files too",
      .self_describing = true,
      .fit_original = fit_original,
      .recognize = recognize,
      .recognize_last = recognize,  // A stated type is no convention that --no-detect turns off.
      .restore = restore,
  };
}

}  // namespace unquant::gguf
