// The format families. Each looks at one stored tensor, and ignores it unless it holds its codes.
#pragma once

#include "formats/module.h"

namespace unquant {

void recognize_paired_fp8(Module& module);
void recognize_unsupported(Module& module);
void recognize_bitsandbytes(Module& module);
void recognize_exl2(Module& module);
void recognize_awq(Module& module);
void recognize_gptq(Module& module);
void recognize_mlx(Module& module);
void recognize_nvfp4(Module& module);
void recognize_gpt_oss(Module& module);
void recognize_mxfp4(Module& module);
void recognize_compressed_integers(Module& module);
void recognize_scaled_fp8(Module& module);
void recognize_plain_fp8(Module& module);
void recognize_unknown_packing(Module& module);

/// For GPTQ and AWQ: how many of `inputs` rows each of `groups` groups has.
u64 infer_group_size(const Module& module, u64 inputs, u64 groups);

/// For compressed-tensors: takes up `weight_g_idx`, if the module has one that is in use.
void take_column_groups(Module& module, const std::string& prefix, u64 groups);

/// For compressed-tensors: refuses a module that lacks a part which all of `schemes` call for. An
/// absent zero point or `g_idx` would decode without complaint.
void require_stated_parts(Module& module, const std::string& prefix,
                          std::span<const Json* const> schemes);

/// Why the config as a whole rules decoding out; else empty.
std::string unsupported_config(const Description& description);

/// The name that `pair` gives the scale of `weight`, if it is about that weight.
std::optional<std::string> paired_scale_name(const ScalePair& pair, std::string_view weight);

}  // namespace unquant
