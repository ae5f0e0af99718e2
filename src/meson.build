library_needs = [threads, fmt, highway, pcre2, simdjson]

# Highway includes these files once for each instruction set, so no unity build can merge them.
simd_sources = files('diff/vector_comparison.cpp')

# Each folder includes only those above it.
library_sources = files(
  'core/buffer.cpp',
  'core/codes.cpp',
  'core/dtype.cpp',
  'core/finding.cpp',
  'core/interrupt.cpp',
  'core/json.cpp',
  'core/json_document.cpp',
  'core/json_text.cpp',
  'core/json_writer.cpp',
  'core/name_table.cpp',
  'core/parallel.cpp',
  'core/pattern_index.cpp',
  'core/regex.cpp',
  'core/shape.cpp',
  'core/text.cpp',

  'io/batch.cpp',
  'io/files.cpp',
  'io/gathered_file.cpp',
  'io/input.cpp',
  'io/mapping.cpp',
  'io/medium.cpp',
  'io/output_file.cpp',
  'io/page_cache.cpp',
  'io/store.cpp',
  'io/system.cpp',
)
subdir('remote')
library_sources += files(
  'safetensors/header.cpp',
  'safetensors/header_writer.cpp',
  'safetensors/impostor.cpp',
  'safetensors/index.cpp',
)
subdir('gguf')
library_sources += files(
  'checkpoint/checkpoint.cpp',
  'checkpoint/config.cpp',
  'checkpoint/config_edit.cpp',
  'checkpoint/file_names.cpp',
  'checkpoint/folder_scan.cpp',
  'checkpoint/gguf_files.cpp',
  'checkpoint/gguf_original.cpp',
  'checkpoint/lone_file.cpp',
  'checkpoint/set_files.cpp',
  'checkpoint/shard.cpp',
  'checkpoint/side_files.cpp',
  'checkpoint/tokens.cpp',
  'checkpoint/weight_set.cpp',
  'checkpoint/work_names.cpp',
  'checkpoint/zero_tail.cpp',
)
subdir('decode')
library_sources += files(
  'recipe/byte_ranges.cpp',
  'recipe/grids.cpp',
  'recipe/group_tables.cpp',
  'recipe/range_reader.cpp',
  'recipe/recipe.cpp',
  'recipe/regions.cpp',
  'recipe/scale_rules.cpp',
  'recipe/slice_loader.cpp',

  'tensor/edits.cpp',
  'tensor/output_tensor.cpp',
)
subdir('formats')
library_sources += files(
  'model/activation_scales.cpp',
  'model/contradictions.cpp',
  'model/dimensions.cpp',
  'model/embeddings.cpp',
  'model/expert_blocks.cpp',
  'model/expert_names.cpp',
  'model/expert_table.cpp',
  'model/experts.cpp',
  'model/gguf_model.cpp',
  'model/gguf_settings.cpp',
  'model/gguf_table.cpp',
  'model/layer_checks.cpp',
  'model/model.cpp',
  'model/outline.cpp',
  'model/output_types.cpp',
  'model/pairing.cpp',
  'model/renaming.cpp',
  'model/selection.cpp',
  'model/wrappers.cpp',
)
subdir('adapter')
library_sources += files(
  'stream/anomalies.cpp',
  'stream/batch_plan.cpp',
  'stream/batch_stream.cpp',
  'stream/budget.cpp',
  'stream/engine.cpp',
  'stream/resources.cpp',
  'stream/row_reader.cpp',
  'stream/segment_reader.cpp',
  'stream/task_queue.cpp',
  'stream/view.cpp',

  'plan/builder.cpp',
  'plan/fingerprint.cpp',
  'plan/plan.cpp',
)
subdir('destination')
library_sources += files(
  'convert/adapters.cpp',
  'convert/convert.cpp',

  'validate/deep_scan.cpp',
  'validate/exemptions.cpp',
  'validate/reference.cpp',
  'validate/release_files.cpp',
  'validate/release_weights.cpp',
  'validate/serving.cpp',
  'validate/tokenizer.cpp',
  'validate/validate.cpp',

  'inspect/folding.cpp',
  'inspect/inspect.cpp',

  'diff/comparison.cpp',
  'diff/diff.cpp',
)
subdir('quantize')

source_root = include_directories('.')

# Apart from the rest, so that a unity build compiles no more than this file when it changes.
build_id = static_library(
  'build_id',
  custom_target(
    output: 'build_id.cpp',
    depfile: 'build_id.d',
    command: [files('../tools/build-id'), meson.current_source_dir(), '@OUTPUT@', '@DEPFILE@'],
  ),
  include_directories: source_root,
  override_options: ['unity=off'],
)

# GCC takes ten minutes to instrument the vector kernels for UBSan, and seconds for ASan alone.
kernel_flags = []
if 'address' in get_option('b_sanitize')
  kernel_flags = ['-fno-sanitize=undefined', '-fno-sanitize-address-use-after-scope']
endif

simd_kernels = static_library(
  'simd_kernels',
  simd_sources,
  cpp_args: kernel_flags,
  include_directories: source_root,
  dependencies: library_needs,
  override_options: ['unity=off'],
)

# Everything but `cuda::open_runtime`, for which the tests can link a double.
library = declare_dependency(
  link_with: static_library(
    'unquant',
    library_sources,
    link_whole: [simd_kernels, build_id],
    include_directories: source_root,
    dependencies: library_needs,
  ),
  include_directories: source_root,
  dependencies: library_needs,
)

subdir('decode/cuda')
