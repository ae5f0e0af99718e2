library_needs = [threads, crypto, curl, fmt, highway, pcre2, simdjson, xxhash, zlib]

# Highway includes these files once for each instruction set, so no unity build can merge them.
simd_sources = files(
  'kernels/blocks/encoders.cpp',
  'kernels/blocks/kernels.cpp',
  'kernels/cpu/simd.cpp',
  'kernels/encode/vector_kernels.cpp',
  'kernels/low_rank.cpp',
  'kernels/vector_comparison.cpp',
)

# Each folder includes only those above it.
library_sources = files(
  'base/buffer.cpp',
  'base/dtype.cpp',
  'base/finding.cpp',
  'base/hash.cpp',
  'base/json.cpp',
  'base/json_document.cpp',
  'base/json_writer.cpp',
  'base/name_table.cpp',
  'base/patterns.cpp',
  'base/shape.cpp',
  'base/text.cpp',
  'base/threads.cpp',

  'storage/batch.cpp',
  'storage/files.cpp',
  'storage/input.cpp',
  'storage/output_file.cpp',
  'storage/remote/client.cpp',
  'storage/remote/connection.cpp',
  'storage/remote/content_check.cpp',
  'storage/remote/hub.cpp',
  'storage/remote/remote_file.cpp',
  'storage/remote/remote_store.cpp',
  'storage/remote/url.cpp',
  'storage/store.cpp',

  'container/assembly.cpp',
  'container/container.cpp',
  'container/dcp.cpp',
  'container/deepspeed.cpp',
  'container/gguf.cpp',
  'container/gguf_writer.cpp',
  'container/index.cpp',
  'container/pickle.cpp',
  'container/rank_files.cpp',
  'container/safetensors.cpp',
  'container/state_dict.cpp',
  'container/torch_file.cpp',
  'container/torch_save.cpp',
  'container/zip.cpp',

  'checkpoint/checkpoint.cpp',
  'checkpoint/config.cpp',
  'checkpoint/file_names.cpp',
  'checkpoint/folder_scan.cpp',
  'checkpoint/piece_model.cpp',
  'checkpoint/set_files.cpp',
  'checkpoint/shard.cpp',
  'checkpoint/side_faults.cpp',
  'checkpoint/side_files.cpp',
  'checkpoint/tokens.cpp',
  'checkpoint/weight_set.cpp',

  'kernels/blocks/blocks.cpp',
  'kernels/comparison.cpp',
  'kernels/cpu/cpu_decoder.cpp',
  'kernels/cuda/gpu.cpp',
  'kernels/encode/kernels.cpp',
  'kernels/reference.cpp',
  'kernels/samples.cpp',

  'tensor/byte_ranges.cpp',
  'tensor/factors.cpp',
  'tensor/grids.cpp',
  'tensor/output_tensor.cpp',
  'tensor/recipe.cpp',
  'tensor/slice_loader.cpp',

  'schema/formulas.cpp',
  'schema/renaming.cpp',
  'schema/schema.cpp',
  'schema/table.cpp',
  'schema/values.cpp',

  'architecture/architecture.cpp',
  'architecture/names.cpp',
  'architecture/rearranging.cpp',

  'formats/config_keys.cpp',
  'formats/description.cpp',
  'formats/descriptors.cpp',
  'formats/family.cpp',
  'formats/gguf/fine_tune.cpp',
  'formats/gguf/original.cpp',
  'formats/gguf/restoring.cpp',
  'formats/group_targets.cpp',
  'formats/named_schemes.cpp',
  'formats/recognize.cpp',
  'formats/schemes.cpp',
  'formats/weight.cpp',

  'model/activation_scales.cpp',
  'model/conformance.cpp',
  'model/contradictions.cpp',
  'model/counterparts.cpp',
  'model/dimensions.cpp',
  'model/experts.cpp',
  'model/like.cpp',
  'model/model.cpp',
  'model/outline.cpp',
  'model/pairing.cpp',
  'model/selection.cpp',
  'model/settings.cpp',

  'adapter/adapter.cpp',
  'adapter/apply.cpp',
  'adapter/base_names.cpp',
  'adapter/head.cpp',
  'adapter/image_lora.cpp',
  'adapter/placement.cpp',
  'adapter/settings.cpp',
  'adapter/soundness.cpp',
  'adapter/tokens.cpp',

  'engine/budget.cpp',
  'engine/encode/block_encoder.cpp',
  'engine/encode/encoder.cpp',
  'engine/encode/gatherer.cpp',
  'engine/encode/jobs.cpp',
  'engine/encode/sampling.cpp',
  'engine/encode/scales.cpp',
  'engine/encode/tiling.cpp',
  'engine/engine.cpp',
  'engine/job.cpp',
  'engine/merger.cpp',
  'engine/reader.cpp',
  'engine/task_queue.cpp',
  'engine/view.cpp',

  'output/builder.cpp',
  'output/decision.cpp',
  'output/delivery.cpp',
  'output/fill.cpp',
  'output/fingerprint.cpp',
  'output/folder_destination.cpp',
  'output/guards.cpp',
  'output/mount_decision.cpp',
  'output/mount_destination.cpp',
  'output/mount_folder.cpp',
  'output/plan.cpp',
  'output/work_folder.cpp',

  'commands/convert.cpp',
  'commands/diff.cpp',
  'commands/inspect.cpp',
  'commands/open_model.cpp',
  'commands/quantize/by_scheme.cpp',
  'commands/quantize/choice.cpp',
  'commands/quantize/contents.cpp',
  'commands/quantize/gguf_files.cpp',
  'commands/quantize/gguf_tensors.cpp',
  'commands/quantize/preflight.cpp',
  'commands/quantize/quantize.cpp',
  'commands/validate/deep_scan.cpp',
  'commands/validate/release.cpp',
  'commands/validate/serving.cpp',
  'commands/validate/tokenizer.cpp',
  'commands/validate/validate.cpp',
)
subdir('formats')

source_root = include_directories('.')

# Apart from the rest, so that a unity build compiles no more than this file when it changes.
build_id = static_library(
  'build_id',
  custom_target(
    output: 'build_id.cpp',
    depfile: 'build_id.d',
    command: [
      files('../tools/build-id'),
      '@OUTPUT@',
      '@DEPFILE@',
      meson.current_source_dir(),
      files('../data/schemas.txt'),
    ],
  ),
  include_directories: source_root,
  override_options: ['unity=off'],
)

schema_table = static_library(
  'schema_table',
  configure_file(
    input: 'schema/table_text.cpp.in',
    output: 'table_text.cpp',
    configuration: {'TABLE': import('fs').read('../data/schemas.txt')},
  ),
  cpp_args: ['-Wno-overlength-strings'],
  override_options: ['unity=off'],
)

# These instruction sets have no kernels, and each would still cost a pass over Highway's headers.
# SVE's vectors cannot be held in arrays either, so the encoders would not compile for it.
kernel_flags = [
  '-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)',
]
# Instrumenting the vector kernels takes minutes for UBSan, and seconds for ASan alone.
if 'address' in get_option('b_sanitize')
  kernel_flags += ['-fno-sanitize=undefined', '-fno-sanitize-address-use-after-scope']
endif

simd_kernels = static_library(
  'simd_kernels',
  simd_sources,
  cpp_args: kernel_flags,
  include_directories: source_root,
  dependencies: library_needs,
  override_options: ['unity=off'],
)

# The fuzzers steer by the branches that an input takes. Those of the kernels would only slow them.
coverage = get_option('fuzzers') ? ['-fsanitize=fuzzer-no-link'] : []

# Everything but `cuda::open_runtime`, for which the tests can link a double.
library = declare_dependency(
  link_with: static_library(
    'unquant',
    library_sources,
    cpp_args: coverage,
    link_whole: [simd_kernels, build_id, schema_table],
    include_directories: source_root,
    dependencies: library_needs,
  ),
  link_args: coverage,
  include_directories: source_root,
  dependencies: library_needs,
)

subdir('kernels/cuda')
