// Every kind of finding. The names are permanent; docs/findings.md explains each.
#pragma once

#include <span>
#include <string_view>

#include "base/integers.h"

namespace unquant {

enum class Severity : u8 { note, warning, error };

/// What a finding is about, which decides the exit status of an error.
enum class Topic : u8 { header, files, layout, data, difference, usage, environment };

// Identifier, name, topic, severity when converting, severity when validating.
// clang-format off
#define UNQUANT_CODES(X)                                                       \
  X(not_safetensors,    "not-safetensors",    header,      error,   error)     \
  X(limit_exceeded,     "limit-exceeded",     header,      error,   error)     \
  X(invalid_json,       "invalid-json",       header,      error,   error)     \
  X(duplicate_key,      "duplicate-key",      header,      error,   error)     \
  X(bad_entry,          "bad-entry",          header,      error,   error)     \
  X(unknown_dtype,      "unknown-dtype",      header,      error,   error)     \
  X(size_overflow,      "size-overflow",      header,      error,   error)     \
  X(size_mismatch,      "size-mismatch",      header,      error,   error)     \
  X(overlap,            "overlap",            header,      error,   error)     \
  X(hole,               "hole",               header,      error,   error)     \
  X(truncated,          "truncated",          header,      error,   error)     \
  X(trailing_bytes,     "trailing-bytes",     header,      error,   error)     \
  X(bad_metadata,       "bad-metadata",       header,      error,   error)     \
  X(dtype_spelling,     "dtype-spelling",     header,      warning, error)     \
  X(leading_space,      "leading-space",      header,      warning, warning)   \
  X(unknown_field,      "unknown-field",      header,      warning, warning)   \
  X(misaligned,         "misaligned",         header,      warning, warning)   \
  X(missing_format,     "missing-format",     header,      warning, warning)   \
  X(large_header,       "large-header",       header,      warning, warning)   \
  X(no_safetensors,     "no-safetensors",     header,      error,   error)     \
  X(not_gguf,           "not-gguf",           header,      error,   error)     \
  X(bad_gguf,           "bad-gguf",           header,      error,   error)     \
  X(bad_pickle,         "bad-pickle",         header,      error,   error)     \
  X(bad_checksum,       "bad-checksum",       header,      error,   error)     \
  X(missing_shard,      "missing-shard",      files,       error,   error)     \
  X(missing_tensor,     "missing-tensor",     files,       error,   error)     \
  X(bad_index,          "bad-index",          files,       error,   error)     \
  X(unsafe_path,        "unsafe-path",        files,       error,   error)     \
  X(stale_index,        "stale-index",        files,       warning, error)     \
  X(unindexed_tensor,   "unindexed-tensor",   files,       warning, error)     \
  X(wrong_shard,        "wrong-shard",        files,       warning, error)     \
  X(stale_copy,         "stale-copy",         files,       warning, error)     \
  X(duplicate_tensor,   "duplicate-tensor",   files,       error,   error)     \
  X(partial_tensors,    "partial-tensors",    files,       error,   error)     \
  X(ambiguous_set,      "ambiguous-set",      files,       error,   error)     \
  X(stray_file,         "stray-file",         files,       warning, warning)   \
  X(mixed_stems,        "mixed-stems",        files,       error,   warning)   \
  X(index_metadata,     "index-metadata",     files,       note,    error)     \
  X(total_size,         "total-size",         files,       note,    warning)   \
  X(total_parameters,   "total-parameters",   files,       note,    warning)   \
  X(skipped_folder,     "skipped-folder",     files,       note,    note)      \
  X(broken_link,        "broken-link",        files,       error,   warning)   \
  X(unfinished_work,    "unfinished-work",    files,       note,    error)     \
  X(missing_config,     "missing-config",     files,       note,    error)     \
  X(missing_index,      "missing-index",      files,       note,    error)     \
  X(missing_code,       "missing-code",       files,       note,    error)     \
  X(missing_tokenizer,  "missing-tokenizer",  files,       note,    error)     \
  X(missing_processor,  "missing-processor",  files,       note,    warning)   \
  X(missing_component,  "missing-component",  files,       note,    error)     \
  X(bad_side_file,      "bad-side-file",      files,       error,   error)     \
  X(end_token,          "end-token",          files,       note,    error)     \
  X(token_range,        "token-range",        files,       error,   error)     \
  X(bad_config,         "bad-config",         files,       error,   error)     \
  X(unsupported,        "unsupported",        layout,      error,   warning)   \
  X(ambiguous_layout,   "ambiguous-layout",   layout,      error,   warning)   \
  X(foreign_names,      "foreign-names",      layout,      error,   warning)   \
  X(missing_scale,      "missing-scale",      layout,      error,   error)     \
  X(orphan_scale,       "orphan-scale",       layout,      error,   error)     \
  X(scale_shape,        "scale-shape",        layout,      error,   error)     \
  X(missing_part,       "missing-part",       layout,      error,   error)     \
  X(bad_layout,         "bad-layout",         layout,      error,   error)     \
  X(name_clash,         "name-clash",         layout,      error,   error)     \
  X(like_mismatch,      "like-mismatch",      layout,      error,   error)     \
  X(unknown_architecture, "unknown-architecture", layout,  error,   error)     \
  X(loader_fault,       "loader-fault",       layout,      warning, warning)   \
  X(bad_adapter,        "bad-adapter",        layout,      error,   error)     \
  X(local_base,         "local-base",         files,       note,    error)     \
  X(unmerged_weights,   "unmerged-weights",   layout,      error,   error)     \
  X(not_in_dense,       "not-in-dense",       layout,      error,   error)     \
  X(not_in_reference,   "not-in-reference",   layout,      error,   error)     \
  X(copied_scales,      "copied-scales",      layout,      error,   warning)   \
  X(unscaled_fp8,       "unscaled-fp8",       layout,      warning, warning)   \
  X(stale_config,       "stale-config",       layout,      warning, error)     \
  X(missing_lm_head,    "missing-lm-head",    layout,      error,   error)     \
  X(layer_count,        "layer-count",        layout,      error,   error)     \
  X(missing_layer,      "missing-layer",      layout,      error,   error)     \
  X(incomplete_layer,   "incomplete-layer",   layout,      error,   error)     \
  X(expert_count,       "expert-count",       layout,      error,   error)     \
  X(missing_expert,     "missing-expert",     layout,      error,   error)     \
  X(config_shape,       "config-shape",       layout,      error,   error)     \
  X(missing_weight,     "missing-weight",     layout,      error,   error)     \
  X(bad_setting,        "bad-setting",        layout,      error,   error)     \
  X(tied_head,          "tied-head",          layout,      error,   error)     \
  X(wrapper_prefix,     "wrapper-prefix",     layout,      error,   error)     \
  X(empty_weight,       "empty-weight",       layout,      error,   error)     \
  X(unknown_option,     "unknown-option",     layout,      error,   note)      \
  X(unstated_layout,    "unstated-layout",    layout,      error,   note)      \
  X(missing_activation_scale, "missing-activation-scale", layout, note, warning) \
  X(unlisted_dense_layer,     "unlisted-dense-layer",     layout, note, warning) \
  X(ignored_quantized_layer,  "ignored-quantized-layer",  layout, note, warning) \
  X(undeclared_quantization,  "undeclared-quantization",  layout, note, warning) \
  X(bad_activation_scale,     "bad-activation-scale",     data,   error, error)  \
  X(bad_scale,          "bad-scale",          data,        error,   error)     \
  X(zero_scale,         "zero-scale",         data,        error,   error)     \
  X(bad_group_table,    "bad-group-table",    data,        error,   error)     \
  X(overflow,           "overflow",           data,        error,   error)     \
  X(out_of_range,       "out-of-range",       data,        warning, warning)   \
  X(non_finite,         "non-finite",         data,        warning, error)     \
  X(narrowed_f32,       "narrowed-f32",       data,        note,    note)      \
  X(zero_matrix,        "zero-matrix",        data,        warning, warning)   \
  X(zero_tail,          "zero-tail",          data,        error,   error)     \
  X(update_lost,        "update-lost",        data,        error,   warning)   \
  X(rounded_twice,      "rounded-twice",      data,        warning, warning)   \
  X(one_sided,          "one-sided",          difference,  error,   error)     \
  X(shape_differs,      "shape-differs",      difference,  error,   error)     \
  X(values_differ,      "values-differ",      difference,  error,   error)     \
  X(usage,              "usage",              usage,       error,   error)     \
  X(no_match,           "no-match",           usage,       error,   error)     \
  X(unused_glob,        "unused-glob",        usage,       warning, warning)   \
  X(dest_in_the_way,    "dest-in-the-way",    usage,       error,   error)     \
  X(dest_is_source,     "dest-is-source",     usage,       error,   error)     \
  X(not_found,          "not-found",          environment, error,   error)     \
  X(no_access,          "no-access",          environment, error,   error)     \
  X(network_error,      "network-error",      environment, error,   error)     \
  X(io_error,           "io-error",           environment, error,   error)     \
  X(disk_full,          "disk-full",          environment, error,   error)     \
  X(low_space,          "low-space",          environment, error,   error)     \
  X(source_changed,     "source-changed",     environment, error,   error)     \
  X(hash_mismatch,      "hash-mismatch",      environment, error,   error)     \
  X(unchecked_hash,     "unchecked-hash",     environment, note,    note)      \
  X(out_of_memory,      "out-of-memory",      environment, error,   error)     \
  X(device_failed,      "device-failed",      environment, error,   error)     \
  X(device_fallback,    "device-fallback",    environment, note,    note)      \
  X(pageable_memory,    "pageable-memory",    environment, warning, warning)   \
  X(other_work,         "other-work",         environment, warning, warning)   \
  X(relaxed_shard,      "relaxed-shard",      environment, warning, warning)   \
  X(interrupted,        "interrupted",        environment, error,   error)     \
  X(internal_error,     "internal-error",     environment, error,   error)
// clang-format on

enum class Code : u8 {
#define UNQUANT_IDENTIFIER(identifier, ...) identifier,
  UNQUANT_CODES(UNQUANT_IDENTIFIER)
#undef UNQUANT_IDENTIFIER
};

struct CodeInfo {
  Code code;
  std::string_view name;
  Topic topic;
  Severity converting;
  Severity validating;
};

std::span<const CodeInfo> all_codes();
const CodeInfo& info(Code code);
std::string_view severity_name(Severity severity);

}  // namespace unquant
