library_sources += files(
  'adapter.cpp',
  'apply.cpp',
  'base_names.cpp',
  'factors.cpp',
  'merger.cpp',
  'placement.cpp',
  'settings.cpp',
  'token_tensors.cpp',
  'trained_files.cpp',
)
simd_sources += files('low_rank.cpp')
