library_sources += files(
  'config_graft.cpp',
  'contents.cpp',
  'dense_reader.cpp',
  'dense_update.cpp',
  'kernels.cpp',
  'layouts.cpp',
  'preflight.cpp',
  'quantize.cpp',
  'scales.cpp',
  'shard_encoder.cpp',
  'task_lists.cpp',
  'tile_encoder.cpp',
  'tiling.cpp',
)
simd_sources += files('vector_kernels.cpp')
